"""Losses: a batch in, named losses out."""
