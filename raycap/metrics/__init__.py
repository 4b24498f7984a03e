"""Scores for captions and for drawings."""
