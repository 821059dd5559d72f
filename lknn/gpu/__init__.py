"""This package runs the scan and the router on a CUDA GPU.

Only `devices`, `pool` and `rows` can be imported without torch and Triton.
"""
