"""This package reproduces the learned kd-tree paper. docs/paper.md shows the results."""

from lknn.experiment.grid import run_experiment

__all__ = ["run_experiment"]
