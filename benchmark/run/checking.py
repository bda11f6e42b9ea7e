"""Contract tests for a user's plugin, on a few drawn scenes and in a few seconds."""

import inspect
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from patchbench.benchmark.config.registry import Registry
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UnsupportedError, UserError, explain
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.detectors.base import Detector, Differentiable, Trainable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.randomness import is_random
from patchbench.benchmark.devices.simulated_cuda import simulated_cuda
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.optim.losses import Objective, per_person_loss
from patchbench.benchmark.plugins.importing import load
from patchbench.benchmark.plugins.probing import inconsistency
from patchbench.benchmark.run.job import Job
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.threat.patches import flattened

_BRIEF = {"stages": [{"size": 128, "steps": 1}], "batch": 2}
_TINY = {
    "reduced": True,
    "data": {"limit": 4},
    "fitting": {"steps": 2, "batch": 2},
    "patch_set": {"rounds": 0, "runs": 2, "steps": 1},
    "defense_training": _BRIEF,
}
_SHAPES = (1, 3, 64, 32), (3, 3, 96, 160)


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    text: str


class _Note(Exception):
    """Something that works, but that the author should know."""


def check(job: Job, text: str, kind: str | None) -> Iterator[Finding]:
    """Stops at the first failure, since later tests would only repeat it."""
    registries = {r.kind: r for r in (job.defenses, job.attacks, job.detectors)}
    kind = kind or _kind(text, registries)
    spec = registries[kind].parse(text)
    with tempfile.TemporaryDirectory() as scratch:
        suite = job.suite.changed(_TINY | ({"detector": text} if kind == "detector" else {}))
        checks = _Checks(replace(job, suite=suite, store=Store(Path(scratch))), spec, kind)
        for claim, test in checks.tests():
            try:
                test()
            except _Note as note:
                yield Finding("note", str(note))
            except (Exception, SystemExit) as error:
                yield Finding("FAIL", f"{claim}: {explain(error)}")
                return
            else:
                yield Finding("ok", claim)


def _kind(text: str, registries: dict[str, Registry]) -> str:
    spec = Spec.parse_stack(text)
    if not spec.plugin:
        return next((kind for kind, r in registries.items() if spec.name in r.entries), "defense")
    registry = registries["defense"]
    _, target = registry.member(spec, load(registry.source(registry.parse(text))).module)
    if isinstance(target, Detector) or hasattr(target, "detect") or hasattr(target, "candidates"):
        return "detector"
    if inspect.isroutine(target):
        parameters = inspect.signature(target).parameters.values()
        needed = [
            p.name for p in parameters if p.default is p.empty and p.name not in dict(spec.options)
        ]
        return (
            "attack" if {"target", "targets"} & {*needed} else "defense" if needed else "detector"
        )
    return "attack" if hasattr(target, "fit") and not hasattr(target, "build") else "defense"


class _Checks:
    def __init__(self, job: Job, spec: Spec, kind: str) -> None:
        self._bench, self._spec, self._kind = Workbench(job), spec, kind
        self._scoring = job.suite.scoring

    def tests(self) -> Iterator[tuple[str, Callable[[], object]]]:
        if self._kind == "attack":
            yield "It loads as an attack", lambda: self._bench.attacker(self._spec)
            yield "It gives patches with values in [0, 1]", self._attacks
            yield "It runs on CUDA", partial(self._runs_on_cuda, _Checks._patches)
            return
        yield f"It loads as a {self._kind}", lambda: self._subject
        yield "It gives well-formed boxes, and finds the people in drawn scenes", self._detects
        yield "It takes any size of batch and image, and blank images", self._takes_any_shape
        yield "It is the same each time that it is made", self._is_stable
        yield "An image's result does not depend on other images", self._is_consistent
        yield "Attacks will use its own gradient, which leads to the patch", self._has_gradient
        if not (is_detector := self._kind == "detector"):
            yield "`adaptive` sees its evasion measure, and will lower it", self._has_evasion
        else:
            yield "It can be trained, and can grow a class", self._trains
        uses = [_Checks._detects, _Checks._has_gradient] + [_Checks._trains] * is_detector
        yield "It runs on CUDA", partial(self._runs_on_cuda, *uses)

    @cached_property
    def _subject(self) -> Detector:
        if self._kind == "detector":
            return self._bench.detector
        if reason := self._bench.defense(self._spec).unsupported(self._bench.detector):
            raise UnsupportedError(f"{reason} Name another with --detector.")
        return self._bench.defended(self._spec)

    @cached_property
    def _frozen(self) -> Detector:
        return self._subject.frozen(self._bench.compute.exact)

    def _afresh(self, store: str, **changes: Any) -> "_Checks":
        job = self._bench.job
        changed = replace(job, store=Store(job.store.root / store), **changes)
        return _Checks(changed, self._spec, self._kind)

    def _patches(self) -> Sequence[Tensor]:
        bench = self._bench
        made = bench.attack(bench.detector, self._spec)
        worn = bench.worn(bench.detector, self._spec, made, bench.splits.i1)
        return [*chain(*worn.values())] if isinstance(worn, Mapping) else flattened(worn)

    def _attacks(self) -> None:
        if not (first := self._patches()):
            raise _Note("It gives no patch, so it scores as clean.")
        # On CUDA no two fits are equal, since pasting's backward pass adds up in any order.
        on_cpu = self._bench.compute.device.type == "cpu"
        if on_cpu and not all(map(torch.equal, first, self._afresh("again")._patches())):
            raise _Note("Its patches differ from run to run. Seed it from context.seed.")

    def _runs_on_cuda(self, *uses: Callable[["_Checks"], object]) -> None:
        """Where the other tests did not, a simulated GPU stands in."""
        if self._bench.compute.device.type == "cuda":
            return
        with nullcontext() if torch.cuda.is_available() else simulated_cuda():
            on_cuda = self._afresh("cuda", device="cuda")
            for use in uses:
                with suppress(_Note):
                    use(on_cuda)

    def _detects(self) -> None:
        bench = self._bench
        found = evaluate(self._subject, bench.splits.i1, [], bench.context, shown=False)
        if unknown := {str(n) for each in found.detections for n in each.labels} - {
            *self._subject.classes
        }:
            raise UserError(f"It labels boxes {min(unknown)!r}, which is not among its `classes`.")
        if not found.score(bench.suite.threat.target, self._scoring).ap:
            raise _Note(
                "It finds nobody in drawn scenes. Are its boxes xyxy in pixels, and its "
                "input RGB in [0, 1]?"
            )

    @torch.no_grad()
    def _takes_any_shape(self) -> None:
        for shape in _SHAPES:
            images = torch.zeros(shape, device=self._bench.compute.device)
            if len(self._frozen.detect(images, self._scoring)) != len(images):
                raise UserError("`detect` must return one `Detections` for each image.")
            if self._kind == "detector" and isinstance(self._frozen, Differentiable):
                _check_candidates(
                    self._frozen.candidates(images), len(images), len(self._frozen.classes)
                )

    def _is_stable(self) -> None:
        again = _Checks(self._bench.job, self._spec, self._kind)._subject
        if again.fingerprint() != self._subject.fingerprint():
            raise UserError("Its weights differ each time, so nothing could be cached. Seed them.")

    def _is_consistent(self) -> None:
        if fault := inconsistency(self._subject):
            raise UserError(f"{fault} Until then it is not ranked.")
        if is_random(self._frozen, self._bench.first_image(), self._scoring):
            raise _Note("It is random, so gradients and scores will be means over several draws.")

    def _has_gradient(self) -> None:
        try:
            fit = self._bench.context.fit_patch(self._subject, Objective("check", per_person_loss))
        except UnsupportedError as error:
            if self._kind == "detector" and isinstance(self._subject, Differentiable):
                raise
            raise _Note(f"{error} It will not be ranked.") from error
        (attacked,) = self._bench.context.attacked(self._subject)
        if fit.history.surrogate and attacked.is_bypassed:
            raise _Note(
                "Attacks will use our surrogate gradient (BPDA), which takes it for the identity. "
                "Its own is missing, or lowers the loss less."
            )
        if fit.history.surrogate:
            raise _Note("Attacks will use its own surrogate gradient, and not BPDA's.")

    def _has_evasion(self) -> None:
        gradient = None
        with suppress(UnsupportedError):  # The test before this one has said so.
            gradient = self._bench.context.attacked(self._subject)[0].evasion_gradient()
        if gradient is None:
            raise _Note("Attacks see no evasion measure. If it looks for patches, give it one.")
        if not gradient.any():
            raise _Note("Its evasion measure has no gradient, so `adaptive` cannot lower it.")

    def _trains(self) -> None:
        if not isinstance(self._subject, Trainable):
            raise _Note("It is not Trainable, so Ad-YOLO and adversarial training are unsupported.")
        grown = self._subject.with_class("another")
        if grown.classes != (*self._subject.classes, "another"):
            raise UserError("`with_class` must return a copy with the name added to `classes`.")
        self._bench.context.train(grown, self._bench.suite.defense_training)


def _check_candidates(found: object, batch: int, classes: int) -> None:
    if not isinstance(found, Candidates):
        raise UserError("`candidates` must return patchbench.Candidates.")
    count = found.boxes.shape[1]
    parts = found.boxes, found.objectness_logits, found.class_log_probabilities
    wanted = [(batch, count, 4), (batch, count), (batch, count, classes)]
    if (shapes := [tuple(part.shape) for part in parts]) != wanted:
        raise UserError(f"`candidates` has the shapes {shapes}, and needs {wanted}.")
    if not (found.class_log_probabilities <= 1e-4).all():
        raise UserError("The third part of `Candidates` must be log-probabilities.")
