"""The Python API. Run it with: python examples/compare.py"""

from pathlib import Path

import patchbench

if __name__ == "__main__":
    blur = f"{Path(__file__).with_name('my_defenses.py')}:blur"
    table = patchbench.run(["none", f"{blur}:sigma=2"], "clean,noise", limit=8)
    print(table.query("split == 'I1'").pivot(index="defense", columns="attack", values="ap"))
