"""This package runs the scan and the router on a CUDA GPU.

Only `devices` and `pool` can be imported without torch and Triton.
"""
