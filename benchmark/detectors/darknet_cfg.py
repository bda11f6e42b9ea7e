"""Darknet's cfg files: a list of sections, each a layer with its settings."""

from dataclasses import dataclass, field
from pathlib import Path

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import CFG_LAYERS, SETTINGS_BYTES, read_text

_LARGEST = 1 << 16


@dataclass(frozen=True)
class Section:
    """`settings` maps each key to its text and its line."""

    kind: str
    path: Path
    line: int
    settings: dict[str, tuple[str, int]] = field(default_factory=dict)

    def fault(self, reason: str, key: str = "") -> UserError:
        line = self.settings[key][1] if key in self.settings else self.line
        return UserError(f"{self.path}, line {line}: {reason}")

    def text(self, key: str, default: str) -> str:
        return self.settings[key][0] if key in self.settings else default

    def numbers(self, key: str, default: object = None) -> list[float]:
        if default is None and key not in self.settings:
            raise self.fault(f"[{self.kind}] needs {key}=")
        try:
            values = [float(part) for part in self.text(key, str(default)).strip(", ").split(",")]
        except ValueError:
            values = []
        if not values or not all(abs(value) <= _LARGEST for value in values):
            raise self.fault(f"{key} must hold numbers of at most {_LARGEST}", key)
        return values

    def whole(self, key: str, default: int | None = None, least: int = 1) -> int:
        value, *more = self.numbers(key, default)
        if more or value % 1 or value < least:
            raise self.fault(f"{key} must be a whole number, {least} or more", key)
        return int(value)


def read_cfg(path: Path) -> list[Section]:
    """The layers, without the leading [net]."""
    with as_user_error(path):
        lines = read_text(path, SETTINGS_BYTES).splitlines()
    sections: list[Section] = []
    for number, raw in enumerate(lines, 1):
        line = raw.partition("#")[0].strip()
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1].strip().lower(), path, number))
        elif line and not line.startswith(";"):
            key, equals, value = (part.strip() for part in line.partition("="))
            if not (sections and equals):
                raise UserError(f"{path}, line {number}: expected a [section] or a key=value.")
            sections[-1].settings.setdefault(key, (value, number))  # Darknet reads the first.
    if not sections or sections[0].kind not in {"net", "network"}:
        raise UserError(f"{path} is not a Darknet cfg file, which starts with [net].")
    if len(sections) > CFG_LAYERS:
        raise UserError(f"{path} has {len(sections):,} layers, over the limit of {CFG_LAYERS:,}.")
    return sections[1:]
