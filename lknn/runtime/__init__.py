"""The runtime runs resumable tasks on Dask within a memory budget. It knows nothing of kNN."""
