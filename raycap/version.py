"""The release's number. It has a module of its own, so that any other can import it."""

__version__ = "0.5.0"
