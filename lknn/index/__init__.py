"""The index in memory: its cells, its engines, and the planner that picks among them."""
