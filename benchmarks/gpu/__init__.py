"""Everything that there is to know of lknn on one CUDA card: `make gpu-check`."""
