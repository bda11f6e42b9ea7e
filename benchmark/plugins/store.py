"""The store as a plugin sees it, where all that its work could depend on is in each key unasked."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from patchbench.benchmark.core.errors import MissingDataError
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.store import INPUTS_FILE, Store, write_atomically
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.plugins.observation import Observation, content_digest

_TRAINING_DATA = "<the training data>"


@dataclass(frozen=True, kw_only=True)
class PluginStore(Store):
    """`scope` is what the plugin was given. What it has read so far joins each key. What it reads
    while it makes an artifact is listed there, and must be unchanged for that to be served."""

    scope: Mapping[str, object]
    observation: Observation
    open_training_data: Callable[[], list[Dataset]]
    _fetched: dict[str, Path] = field(default_factory=dict)

    def training_data(self) -> list[Dataset]:
        """Asking for it counts as reading it."""
        datasets = self.open_training_data()
        self.observation.reads[_TRAINING_DATA] = self._current(_TRAINING_DATA)
        return datasets

    def fetch(self, kind: str, key: Mapping[str, object], make: Callable[[Path], object]) -> Path:
        # One key gives one folder, though the plugin has read more by the time that it asks again.
        if (name := digest(kind, key)) not in self._fetched:
            self._fetched[name] = self._fetch_scoped(kind, key, make)
        return self._fetched[name]

    def _fetch_scoped(
        self, kind: str, key: Mapping[str, object], make: Callable[[Path], object]
    ) -> Path:
        seen, made = self.observation, []
        before = {*seen.reads}

        def observed(draft: Path) -> None:
            made.append(make(draft))
            for name in seen.reads.keys() - before:
                scratch = seen.reads[name] and name != _TRAINING_DATA and not Path(name).exists()
                if scratch or Path(name).absolute().is_relative_to(draft.absolute()):
                    del seen.reads[name]
            inputs = {name: found for name, found in seen.reads.items() if name not in before}
            write_atomically(draft / INPUTS_FILE, json.dumps(inputs).encode())

        scoped = {"key": key, **self.scope, "read": seen.contents, "libraries": {**seen.libraries}}
        changes: list[object] = []
        while True:
            folder = super().fetch(kind, scoped | {"changes": changes}, observed)
            inputs = json.loads((folder / INPUTS_FILE).read_bytes())
            now = inputs if made else {name: self._current(name) for name in inputs}
            if now == inputs:
                # The plugin has then read the same, whether the artifact was made or served.
                seen.reads |= inputs
                return folder
            changes.append(now)

    def _current(self, name: str) -> str | None:
        if name != _TRAINING_DATA:
            return content_digest(name)
        try:
            return digest([dataset.fingerprint for dataset in self.open_training_data()])
        except MissingDataError:
            return None
