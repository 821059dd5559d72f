"""The scan and the router on a CUDA card. Only `cards` can be imported without torch and Triton."""
