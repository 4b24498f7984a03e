"""Scores, pictures and tables for trained models."""
