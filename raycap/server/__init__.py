"""Asks a model behind an OpenAI-compatible server for captions, and checks and keeps its answers."""
