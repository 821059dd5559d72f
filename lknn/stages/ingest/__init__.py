"""The ingest stage reads users' files: once to find their columns, and once to store their rows."""
