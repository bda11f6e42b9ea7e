"""The shipped bank: our strongest patches of every family. It is frozen with `adaptive`."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from patchbench.attacks.adaptive.routes import Route
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.scoring.records import record_files
from patchbench.benchmark.threat.patches import Patch, load_saved, save_patch

FOLDER = SHIPPED / "bank"


class Origin(BaseModel):
    """The defense that a patch was fitted against, and its route for each size of person."""

    against: str
    routes: tuple[Route, Route, Route] = (Route(), Route(), Route())


class Entry(NamedTuple):
    name: str
    patch: Patch
    origin: Origin


def read_bank(folder: Path = FOLDER) -> list[Entry]:
    return [
        Entry(
            file.stem,
            load_saved(file.with_suffix(".png")),
            Origin.model_validate_json(file.read_bytes()),
        )
        for file in sorted(folder.glob("[!.]*.json"))
    ]


def read_results(folder: Path) -> list[Entry]:
    """The patch of each cell under a folder of results, as a bank."""
    files = [file for file in sorted(folder.rglob("patch.png")) if record_files(file.parent)]
    if not files:
        raise UserError(f"No results under {folder} have a patch. Name the --out of a run.")
    return [Entry(file.parent.name, load_saved(file), Origin(against="")) for file in files]


def add_to_bank(entry: Entry, folder: Path) -> None:
    save_patch(entry.patch, folder / f"{entry.name}.png")
    about = f"{entry.origin.model_dump_json(exclude_defaults=True)}\n"
    write_atomically(folder / f"{entry.name}.json", about.encode())
