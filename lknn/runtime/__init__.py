"""Dask, memory budgets, resumable parts and progress. Nothing here knows of kNN."""
