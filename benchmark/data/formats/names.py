"""Files of class names, one a line."""

from pathlib import Path

from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import SETTINGS_BYTES, read_text


def read_names(path: Path) -> list[str]:
    with as_user_error(path):
        names = [class_name(line) for line in read_text(path, SETTINGS_BYTES).rstrip().splitlines()]
    if not all(names or [""]):
        line = [*names, ""].index("") + 1
        raise UserError(
            f"{path}, line {line}: it is empty, which would shift the classes after it."
        )
    return names
