"""The contracts and the engine. Nothing here names a particular attack or defense."""

from pathlib import Path

__version__ = "0.1.0"

PRODUCT = Path(__file__).resolve().parent.parent  # The folder that holds our four packages.
