"""The papers' tables: which jobs give their rows, and their results beside the published figures."""
