"""This package fits scaling, PCA, the projection and the partitions' cuts to the training rows."""
