"""The learned kd-tree paper's experiment. docs/paper.md shows its results."""

from lknn.experiment.grid import run_experiment

__all__ = ["run_experiment"]
