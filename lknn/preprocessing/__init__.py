"""These are fitted on the training rows: scaling, PCA, the projection and the partitions' cuts."""
