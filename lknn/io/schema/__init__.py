"""The schema is inferred from a profile of all the training rows."""
