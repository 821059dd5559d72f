"""Arrays in, arrays out. Nothing here knows of files, workers or networks."""
