"""The runtime runs resumable tasks on threads or on Dask, within a memory budget."""
