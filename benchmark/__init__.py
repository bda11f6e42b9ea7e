"""The contracts and the engine. Nothing here names a particular attack or defense."""

import os
from pathlib import Path

__version__ = "0.1.0"

HOME = Path(__file__).parent
PRODUCT = HOME.parent  # It holds `attacks` and the rest: a checkout, or the installed package.
SHIPPED = HOME / "shipped"
# Where all of our own code lies.
OUR_FOLDERS = tuple(
    f"{PRODUCT / name}{os.sep}"
    for name in ("benchmark", "attacks", "defenses", "leaderboard", "patchbench")
)
