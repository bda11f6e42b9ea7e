"""Make the defense, attack or detector that a spec names. A user's is kept to the contracts."""

import copy
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from torch.nn import ModuleList

from patchbench.benchmark.config.registry import Registry, option_content
from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.provenance import code_digest, model_key
from patchbench.benchmark.core.store import NotStoredError, Store, write_atomically
from patchbench.benchmark.detectors.base import Detector, why_no_gradient
from patchbench.benchmark.detectors.preprocessed import Preprocessed
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.devices.portability import portable
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import (
    Attack,
    Defense,
    Method,
    Patches,
    Retraining,
    Setup,
    Victim,
)
from patchbench.benchmark.methods.gradient_attack import OneLoss
from patchbench.benchmark.methods.per_image import PerImageAttack, SeenImage
from patchbench.benchmark.methods.steps import Step
from patchbench.benchmark.optim.losses import Objective
from patchbench.benchmark.plugins.forms import instantiate
from patchbench.benchmark.plugins.importing import load
from patchbench.benchmark.plugins.late_reads import changed_late_reads
from patchbench.benchmark.plugins.observation import read_for_callers
from patchbench.benchmark.plugins.probing import Probe
from patchbench.benchmark.plugins.store import PluginStore
from patchbench.benchmark.threat.patches import BySize
from patchbench.benchmark.threat.printability import threat_key


def make_defense(registry: Registry, spec: Spec) -> Defense:
    if spec.layers:
        return _Stack([make_defense(registry, layer) for layer in spec.layers])
    defense: Defense = _built_in(registry, spec) or _UserDefense(_Plugin(registry, spec))
    return defense


def make_attack(registry: Registry, spec: Spec) -> Attack:
    attack: Attack | None = _built_in(registry, spec)
    if attack:
        return attack
    plugin = _Plugin(registry, spec)
    return (_UserPerImageAttack if hasattr(plugin.made, "fit_image") else _UserAttack)(plugin)


def make_detector(registry: Registry, spec: Spec, probe: Probe, store: Store) -> Detector:
    def made(plugin: _Plugin) -> Detector:
        return _checked(plugin.made, spec.name)

    detector: Detector = _built_in(registry, spec) or _identified(
        _Plugin(registry, spec), made, probe, store
    )
    return detector


def _built_in(registry: Registry, spec: Spec) -> Any:
    read_for_callers([spec.plugin[0] if spec.plugin else "", *dict(spec.options).values()])
    if spec.name not in registry.built_in:
        return None
    return instantiate(registry.resolve(spec), spec, registry.kind)[0]


class _Plugin:
    """One import of a user's code, and the object that was `made` from it."""

    def __init__(self, registry: Registry, spec: Spec) -> None:
        self._registry, self.spec, self._spent = registry, spec, False
        with seeded("importing"):
            self._import = load(registry.source(spec))
        self.observation, self.folder = self._import.observation, self._import.folder
        self.running = self._import.running
        with self.running():
            self._member, target = registry.member(spec, self._import.module)
            self.made, options = instantiate(target, spec, registry.kind)
        self._options = {
            name: option_content(dict(spec.options)[name]) or repr(value)
            for name, value in options.items()
        }

    @property
    def signature(self) -> str:
        """Of its code, its options and all that it has read so far. No file's name counts."""
        return digest(self._member, self._options, self.observation.contents)

    def unused(self) -> "_Plugin":
        """This one the first time, and then a new one, so that no use depends on an earlier one."""
        spent, self._spent = self._spent, True
        return _Plugin(self._registry, self.spec) if spent else self

    def context(self, context: Context, *given: Detector) -> Context:
        suite = context.suite
        scope = {
            "plugin": [str(self._import.file.path), self.signature],
            "code": code_digest(__name__),
            "detectors": list(map(model_key, given)),
            "data": context.i0.fingerprint,
            "settings": [suite.rules, suite.base_training, threat_key(suite.threat)],
            "seed": context.seed,
            "retrain": context.retrain,
            "compute": str(context.compute),
        }
        store = PluginStore(
            context.store.root,
            context.store.read_only,
            scope=scope,
            observation=self.observation,
            open_training_data=context.training_data,
        )
        return replace(
            context, plugin=self.signature, store=store, training_data=store.training_data
        )


def _checked(detector: object, name: str) -> Detector:
    if not isinstance(detector, Detector):
        raise UserError(f"{name} must give a patchbench.Detector, not {type(detector).__name__}.")
    checked = copy.copy(detector)
    for attribute, held in list(vars(checked).items()):  # torch does not look inside a list.
        if isinstance(held, list | tuple) and held and all(isinstance(m, Detector) for m in held):
            setattr(checked, attribute, ModuleList(held))
    named = (getattr(each, "classes", None) for each in (checked, *checked.members()))
    classes = next(filter(None, named), None)
    if not classes or isinstance(classes, str):
        raise UserError(f'{name}: set the detector\'s `classes` to names, such as ("person",).')
    checked.classes = tuple(map(class_name, classes))
    return checked


def _identified(
    source: _Plugin, make: Callable[[_Plugin], Detector], probe: Probe, store: Store
) -> Detector:
    """The plugin's detector, with what it was seen to read and to answer in its fingerprint."""
    plugin = source.unused()
    with plugin.running():
        detector = make(plugin)
        answers = probe.answers(detector)
        detector.identity += digest(probe.outputs(detector, answers), plugin.signature)
        # A function is never run under autocast, so it cannot tell.
        if type(detector) is not Preprocessed and probe.changes_with_precision(detector, answers):
            detector.half_precision = False
        late = changed_late_reads(plugin.observation, plugin.folder, detector.fingerprint(), store)
        detector.identity += digest(late)
        detector.depends_on = digest(plugin.observation.libraries)

        def remake() -> Detector:
            twin = source.unused()
            with twin.running():
                return make(twin)

        def test(folder: Path) -> None:
            fault = probe.inconsistency(answers, remake)
            write_atomically(folder / "fault.json", json.dumps(fault).encode())

        key = [model_key(detector), probe.scoring, code_digest(__name__)]
        with suppress(NotStoredError):  # A dry run ranks nothing.
            folder = store.fetch("checks", {"detector": key}, test)
            detector.inconsistency = json.loads((folder / "fault.json").read_bytes())
    return detector


class _UserMethod(Method):
    """It need not inherit from anything."""

    def __init__(self, plugin: _Plugin) -> None:
        self.plugin = plugin
        self.version = getattr(plugin.made, "version", 1)

    def unsupported(self, detector: Detector) -> str | None:
        ask: Callable[[Detector], str | None] | None = getattr(
            self.plugin.made, "unsupported", None
        )
        return ask(detector) if ask else None


class _UserDefense(_UserMethod, Defense):
    def __init__(self, plugin: _Plugin) -> None:
        super().__init__(plugin)
        made = plugin.made
        if not hasattr(made, "build") and (not callable(made) or isinstance(made, Detector)):
            raise UserError(
                f"{plugin.spec.name} is not a defense. Write a function or an nn.Module from "
                "images to images, or a class with build(detector, context)."
            )

    def build(self, detector: Detector, context: Context) -> Detector:
        suite, name = context.suite, str(self.plugin.spec)

        def wrapped(plugin: _Plugin) -> Detector:
            defended = Preprocessed(detector, plugin.made, name)
            defended.identity = ""  # Its name holds its file's, and where that lies must not count.
            return defended

        def built(plugin: _Plugin) -> Detector:
            # It gets a copy, so that no slip of its own can change the figures of other cells.
            own = copy.deepcopy(detector).to(context.compute.device)
            with seeded("building", context.seed):
                made = portable(plugin.made.build)(own, plugin.context(context, detector))
            # What it learns may lie in no weight, so all that it was given is in its identity.
            given = detector.fingerprint(), context.i0.fingerprint, context.seed
            defended = _checked(made, name).cpu()
            defended.identity += digest(given, suite.rules, threat_key(suite.threat))
            return defended

        make = built if hasattr(self.plugin.made, "build") else wrapped
        return _identified(self.plugin, make, Probe(suite.scoring, context.compute), context.store)


class _UserAttack(_UserMethod, Attack):
    def __init__(self, plugin: _Plugin) -> None:
        super().__init__(plugin)
        if not (hasattr(plugin.made, "fit") or callable(plugin.made)):
            raise UserError(
                f"{plugin.spec.name} is not an attack. Write a function loss(candidates, targets), "
                "or a class with fit(victim, context)."
            )

    def unsupported(self, detector: Detector) -> str | None:
        has_fit = hasattr(self.plugin.made, "fit")
        return super().unsupported(detector) if has_fit else why_no_gradient(detector)

    def fit(self, victim: Victim, context: Context) -> Patches:
        plugin = self.plugin.unused()
        own = plugin.context(context, victim.undefended, victim.defended)

        def make(folder: Path) -> None:
            copies = copy.deepcopy((victim.undefended, victim.defended))
            given = Victim(*(detector.to(context.compute.device) for detector in copies))
            made = portable(plugin.made.fit)(given, own)
            if not isinstance(made, Patches):
                many = isinstance(made, list | tuple) and not isinstance(made, BySize)
                made = Patches(made if many else [made])
            made.accepted(f"The attack {plugin.spec}").save(folder)

        with seeded("attacking", context.seed), plugin.running():
            if hasattr(plugin.made, "fit"):
                return Patches.load(own.store.fetch("attacks", {}, make))
            return OneLoss(Objective("The attack's own loss", plugin.made)).fit(victim, own)


class _UserPerImageAttack(_UserAttack, PerImageAttack):
    @property
    def key(self) -> object:
        return self.plugin.signature

    def afresh(self) -> Self:
        """`fit_image` imports the plugin again, so that not even its globals outlive an image."""
        return self

    def fit_image(self, seen: SeenImage) -> Sequence[Tensor]:
        plugin = self.plugin.unused()
        with plugin.running():
            pictures: Sequence[Tensor] = portable(plugin.made.fit_image)(seen)
        return pictures


class _Stack(Defense):
    """Images pass through the layers from left to right, into the retrained detector."""

    def __init__(self, layers: list[Defense]) -> None:
        retraining = list(filter(_retrains, layers))
        self._inside_out = retraining + [d for d in reversed(layers) if d not in retraining]

    def unsupported(self, detector: Detector) -> str | None:
        return next(filter(None, (d.unsupported(detector) for d in self._inside_out)), None)

    def needs(self, setup: Setup) -> Sequence[Step]:
        return self._inside_out[0].needs(setup)

    def build(self, detector: Detector, context: Context) -> Detector:
        for layer in self._inside_out:
            detector = layer.build(detector, context)
        return detector


def _retrains(defense: Defense) -> bool:
    made = defense.plugin.made if isinstance(defense, _UserDefense) else defense
    return isinstance(made, Retraining)
