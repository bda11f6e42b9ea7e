"""The wheel, installed on its own and used from a folder with packages of the same names."""

import os
import shutil
import subprocess
import sys

from tests.helpers import ROOT

PLUGIN = """
import patchbench
from defenses.tools import LEVEL

def dim(images):
    assert "site" in patchbench.__file__
    return images * LEVEL
"""


def test_the_wheel_holds_all_that_a_stranger_needs(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--no-build-isolation", "--target", site, source], check=True)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "patchbench"}
    for name in ("attacks", "benchmark", "defenses", "leaderboard"):
        modules = (
            {file.relative_to(root) for file in (root / name).rglob("*.py")}
            for root in (source, site / "patchbench")
        )
        assert next(modules) == next(modules)
    for name in ("attacks", "defenses"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("")
    (work / "defenses" / "tools.py").write_text("LEVEL = 0.9")
    (work / "defenses" / "dim.py").write_text(PLUGIN)
    (work / "small.toml").write_text('extends = "sample"\nscoring.image_size = 96')

    def patchbench(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site), "PATCHBENCH_CACHE": "cache"}
        command = [sys.executable, site / "bin" / "patchbench", *arguments]
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    cell = "--defense", "dim+sac+adyolo", "--attack", "whitebox"
    patchbench("run", *cell, "--suite", "small.toml", "--limit=1", "--steps=1")
    page = patchbench("leaderboard", "results", "--published", "--format", "html")
    assert all(text in page for text in ("dim+sac+adyolo", "inria:test", "adaptive: "))
