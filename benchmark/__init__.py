"""The contracts and the engine. Nothing here names a particular attack or defense."""

__version__ = "0.1.0"
