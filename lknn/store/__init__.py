"""This package stores Zarr groups, datasets and index versions. See docs/format.md."""
