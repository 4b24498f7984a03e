"""Optimisers, and the update that each stage makes from one batch."""
