"""A stored index is searched on a cluster's workers."""
