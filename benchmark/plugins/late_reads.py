"""Files that a plugin reads only for some images, after its fingerprint has been taken."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.store import Store, write_atomically
from patchbench.benchmark.plugins.observation import Observation, content_digest

_LEDGERS = ".reads"  # Hidden, so never pruned: it must outlive all that depends on it.


def changed_late_reads(seen: Observation, home: Path, key: object, store: Store) -> list[object]:
    """Those that have changed since a plugin with this `key` first read them, for its fingerprint.

    From here on, each new one joins the store's ledger. One in the plugin's folder, `home`, is
    known by its place there, since a copy of the plugin has its own.
    """
    prefix, began = f"{home}{os.sep}", time.time()

    def current(name: str, at_home: bool) -> str | None:
        return content_digest(prefix * at_home + name)

    changes: list[object] = []
    while True:
        ledger = store.root / _LEDGERS / digest(key, changes)
        entries = [json.loads(file.read_bytes()) for file in sorted(ledger.glob("[!.]*"))]
        now = {name: (current(name, at_home), then) for name, at_home, then in entries}
        changed = {name: found for name, (found, then) in now.items() if found != then}
        if not changed:
            break
        changes.append(changed)

    def enter(file: str) -> None:
        place = file.removeprefix(prefix), file.startswith(prefix)
        entry = ledger / digest(place)
        with suppress(OSError):  # A store that cannot be written gains no figures either.
            if file not in seen.reads:
                entry.unlink(missing_ok=True)
            # One that is newer than this run is scratch, which a program of the plugin's wrote.
            elif not entry.exists() and not (seen.reads[file] and os.stat(file).st_ctime > began):
                write_atomically(entry, json.dumps([*place, seen.reads[file]]).encode())

    if not store.read_only:
        seen.listeners.append(enter)
    return changes
