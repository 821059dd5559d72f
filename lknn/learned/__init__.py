"""The network that routes queries to cells. Only `training` imports torch."""
