"""This package infers the schema from a profile of all the training rows."""
