"""Each reader turns one kind of file into batches of rows."""
