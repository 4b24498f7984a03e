"""The readers, the table of a run's photos, its split, and the store of their features."""
