"""Results are written as CSV, Parquet or Zarr."""
