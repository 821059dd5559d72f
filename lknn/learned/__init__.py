"""This package has the network that routes queries to cells. Only `training` imports torch."""
