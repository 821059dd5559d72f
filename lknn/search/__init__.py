"""This package searches a stored index on a Dask cluster's workers."""
