"""This package writes results as CSV, Parquet or Zarr."""
