"""Measurements of lknn beside its peers. docs/performance.md shows their results."""
