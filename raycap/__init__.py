"""Train image captioners on Ray from many images and few captions."""

__version__ = "0.1.0"
