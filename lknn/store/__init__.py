"""What lknn keeps: Zarr groups, datasets of them, and index versions. See docs/format.md."""
