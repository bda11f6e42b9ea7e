"""Make the adaptive attack's bank. `make bank` runs this, and it resumes.

All are fitted on INRIA Train. A defense's entry comes from the adaptive attack itself, started from
the plain entries that were not fitted against it. So it is what that defense met as a stranger.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor

from patchbench.attacks.adaptive import FALSE_PEOPLE, Race, Run, starts
from patchbench.attacks.adaptive.bank import FOLDER, Entry, Origin, add_to_bank, read_bank
from patchbench.attacks.adaptive.routes import Route
from patchbench.benchmark.config.catalogue import DEFAULT_STORE
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.threat.patches import BySize
from patchbench.experiments.running import make_job

DEFENSES = "none", "adyolo", "m2", "sac"
RACED = "raced-"
_SEED = 1000  # Not one that a board's runs have.
_RATE, _RATE_FOR_PEOPLE = 0.25, 0.1
_CLASS_SHARE, _CLASSES_KEPT, _FAMILY_SHARE = 0.04, 5, 0.125
_FAMILIES: dict[str, tuple[Callable[[int], Tensor], Route]] = {
    "people": (lambda side: starts.two_people(side, _SEED), FALSE_PEOPLE),
    "grey-people": (lambda side: starts.greyscale(starts.two_people(side, _SEED)), FALSE_PEOPLE),
    "grey": (lambda side: starts.greyscale(starts.two_people(side, _SEED)), Route()),
    "smooth": (lambda side: starts.smooth(starts.flat(side), side), Route()),
    "small": (lambda side: starts.shrunk(starts.flat(side // 2), 0.5), Route()),
}


def build(bench: Workbench, part: str, folder: Path) -> Iterator[Entry]:
    """`part` is `classes`, a family, or a defense."""
    defense = part if part in DEFENSES else "none"
    defended = bench.defended(Spec(defense))
    race = Race(defended, defended, bench.attacking)
    if part == "classes":
        yield from _class_directed(race, defended.classes)
    elif part in _FAMILIES:
        start, route = _FAMILIES[part]
        rate = _RATE_FOR_PEOPLE if route.false else _RATE
        runs = [Run(start(race.side(size)), route, rate) for size in range(3)]
        fitted = [race.advanced(run, size, _FAMILY_SHARE, 1, 0) for size, run in enumerate(runs)]
        yield _entry(part, defense, fitted)
    else:
        plain = [entry for entry in read_bank(folder) if not entry.name.startswith(RACED)]
        bank = [entry for entry in plain if entry.origin.against != defense]
        yield _entry(RACED + part, defense, [runs[0] for runs in race.finalists(bank)])


def _class_directed(race: Race, classes: tuple[str, ...]) -> Iterator[Entry]:
    """A short run towards each other class, on people of the middle size. The best go on."""
    routes = [Route(toward=index) for index, name in enumerate(classes) if name != "person"]
    runs = [Run(starts.flat(race.side(1)), route, _RATE) for route in routes]
    runs = [race.advanced(run, 1, _CLASS_SHARE, 1, 0) for run in runs]
    for run in race.judged([runs] * 3, 32)[1][:_CLASSES_KEPT]:
        patch = race.advanced(run, 1, _CLASS_SHARE * 2, 1, 1).patch
        yield Entry(f"toward-{classes[run.route.toward or 0]}", patch, Origin(against="none"))


def _entry(name: str, against: str, runs: list[Run]) -> Entry:
    far, middle, near = (run.route for run in runs)
    origin = Origin(against=against, routes=(far, middle, near))
    return Entry(name, BySize(*(run.patch for run in runs)), origin)


def main(data_root: str, folder: str = str(FOLDER), *parts: str) -> None:
    bench = Workbench(make_job("inria", Path(data_root), DEFAULT_STORE, seed=_SEED))
    for part in parts or ("classes", *_FAMILIES, *DEFENSES):
        for entry in build(bench, part, Path(folder)):
            add_to_bank(entry, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
