"""Run a graph's steps as Ray tasks, one device each.

Every worker builds the same graph, and is then only told the name of a step. Results pass between
steps through the store, so a task that is run again resumes from its checkpoint.
"""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch
from filelock import FileLock, Timeout
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from patchbench.benchmark.config.registry import Registry
from patchbench.benchmark.core.errors import UserError, as_user_error, explain
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.provenance import whole_digest
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.plugins.importing import mirrored
from patchbench.benchmark.run.graph import Ending, Graph, Runner, attempt
from patchbench.benchmark.run.job import Cell, Job
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.scoring.records import Failure

_RETRIES = 3
_CONNECT_SECONDS = 10

_built: dict[str, Graph] = {}


@dataclass(frozen=True)
class _Order:
    """What a worker needs. `scratch` is a folder in the store that is this run's own."""

    job: Job
    cells: Sequence[Cell]
    scratch: Path
    folder: Path
    threads: int

    def graph(self) -> Graph:
        if str(self.scratch) not in _built:
            _built.clear()
            with suppress(OSError):  # Only an option that names a file needs it.
                os.chdir(self.folder)
            torch.set_num_threads(self.threads)
            _built[str(self.scratch)] = Graph(self.job, self.cells)
        return _built[str(self.scratch)]


def run_on_ray(graph: Graph, address: str) -> Iterator[tuple[str, Ending]]:
    """Each step's name and outcome, as it ends. A step fails if one that it needs has."""
    job, on_gpu = graph.bench.job, graph.bench.compute.device.type == "cuda"
    with as_user_error(f"Cannot write to the store, {job.store.root}"):
        job.store.root.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=job.store.root.resolve(), prefix=".ray-")
    with scratch, _connected(address):
        resource = "GPU" if on_gpu else "CPU"
        nodes = [n for n in ray.nodes() if n["Alive"] and n["Resources"].get(resource)]
        if not nodes:
            raise UserError(f"--ray {address}: no node of the cluster has a {resource}.")
        # As many threads as this process has, since their number can change a sum's last digit.
        threads = int(min(torch.get_num_threads(), *(n["Resources"].get("CPU", 1) for n in nodes)))
        portable = _portable(graph, Path(scratch.name), "cuda" if on_gpu else "cpu")
        order = _Order(portable, graph.cells, Path(scratch.name), Path.cwd(), threads)
        _check_nodes(nodes, order, _surroundings(graph), on_gpu)
        needs = {"num_gpus": 1, "num_cpus": 0} if on_gpu else {"num_cpus": threads}
        # A process stays on the first GPU that it used, so each GPU task needs a new one.
        task = ray.remote(max_retries=_RETRIES, max_calls=int(on_gpu), **needs)(_work)
        yield from graph.run(_runner(graph, task, ray.put(order)))


def _runner(graph: Graph, task: Any, order: object) -> Runner:
    running: dict[object, str] = {}

    def next_to_end(ready: list[str]) -> tuple[str, Ending]:
        for name in [name for name in ready if name not in running.values()]:
            running[task.options(name=name).remote(order, name)] = name
        (ended,), _ = ray.wait(list(running))
        try:
            ending = ray.get(ended)
        except RayError as error:
            cause = str(error).strip().splitlines()[0]
            ending = Failure("failed", f"Its Ray worker kept dying: {cause}")
        graph.announce(running[ended], ": failed" if isinstance(ending, Failure) else ": done")
        return running.pop(ended), ending

    return next_to_end


def _work(order: _Order, name: str) -> Ending:
    return attempt(order.graph().steps[name])


@contextmanager
def _connected(address: str) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if address not in {"local", "auto"}:  # Ray itself would go on trying for many minutes.
        with as_user_error(
            f"--ray {address} is not the HOST:PORT of a running cluster", OverflowError
        ):
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    private: dict[str, Any] = {"include_dashboard": False}
    with as_user_error(f"--ray {address}", RuntimeError):
        ray.init(address, logging_level=logging.ERROR, **(private if address == "local" else {}))
    try:
        yield
    finally:
        ray.shutdown()


def _portable(graph: Graph, scratch: Path, device: str) -> Job:
    """The job, with its plugins copied into the store, for any node that lacks them."""
    job = graph.bench.job
    rehearsal = Workbench(replace(job, store=replace(job.store, read_only=True)))
    for defense in {cell.defense for cell in graph.goals}:
        if not job.defenses.is_static(defense):
            with suppress(Exception, SystemExit):  # Only running a plugin shows what it reads.
                rehearsal.defended(defense)

    def sent(registry: Registry) -> Registry:
        files = registry.pinned.items()
        return replace(registry, pinned={name: mirrored(file, scratch) for name, file in files})

    return replace(
        job,
        defenses=sent(job.defenses),
        attacks=sent(job.attacks),
        detectors=sent(job.detectors),
        data_root=job.data_root.resolve(),
        store=Store(job.store.root.resolve()),
        device=device,
    )


def _surroundings(graph: Graph) -> dict[str, str]:
    """What must be the same on every node."""
    bench = graph.bench
    return {
        "patchbench and its libraries": whole_digest(),
        "the data": digest(bench.splits.i0.fingerprint, bench.splits.i1.fingerprint),
        "the files that options name": digest([bench.job.named_files(c) for c in graph.cells]),
        "the kind of device": str(bench.compute),
    }


def _check_nodes(nodes: list[Any], order: _Order, expected: dict[str, str], on_gpu: bool) -> None:
    task = ray.remote(num_cpus=0, num_gpus=int(on_gpu), max_calls=int(on_gpu))(_check)
    with FileLock(order.scratch / "held"):
        checks = [
            task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
            ).remote(order, expected)
            for node in nodes
        ]
        for node, check in zip(nodes, checks, strict=True):
            try:
                problem = ray.get(check)
            except RayError as error:
                problem = f"it cannot run patchbench: {str(error).strip().splitlines()[-1]}"
            if problem:
                raise UserError(f"Ray node {node['NodeManagerAddress']}: {problem}")


def _check(order: _Order, expected: dict[str, str]) -> str | None:
    store = order.job.store.root
    if not order.scratch.is_dir():
        return f"it cannot see the store. Mount {store} on every node, or name a shared --cache."
    try:
        with suppress(Timeout), FileLock(order.scratch / "held", blocking=False):
            return f"file locks in {store} do not hold between nodes. Mount it with flock support."
        tempfile.TemporaryFile(dir=order.scratch).close()
        found = _surroundings(order.graph())
    except Exception as error:
        return explain(error)
    differing = [name for name in expected if found[name] != expected[name]]
    return f"it differs from this machine in {' and '.join(differing)}." if differing else None
