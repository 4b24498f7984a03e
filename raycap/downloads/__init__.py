"""Fetch the official data sets."""
