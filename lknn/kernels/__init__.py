"""These Numba kernels take and return arrays. They know nothing of files, workers or networks."""
