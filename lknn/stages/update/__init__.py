"""These stages decide which rows an index holds, and apply changes to those that it has."""
