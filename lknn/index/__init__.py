"""This package holds an index's cells, its engines, and the planning that chooses among them.

Nothing here reads a file or knows of Dask. Start at `searcher`, and then read `memory`.
"""
