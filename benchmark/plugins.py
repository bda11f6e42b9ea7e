"""From what a spec names, in any of the forms that a user may write, to the contracts."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from benchmark.context import Context
from benchmark.contracts import Attack, Defense, Method, Patches, Retraining, Setup, Victim
from benchmark.data.dataset import Dataset, class_name
from benchmark.detectors.base import Detector
from benchmark.detectors.preprocessed import Preprocessed, Transform
from benchmark.errors import UserError, explain
from benchmark.gradient_attack import Descent
from benchmark.hashing import digest
from benchmark.losses import Objective
from benchmark.options import arguments
from benchmark.printing import threat_key
from benchmark.randomness import seeded
from benchmark.registry import Registry
from benchmark.specs import Spec
from benchmark.steps import Cost, Step


def make_defense(registry: Registry, spec: Spec) -> Defense:
    if spec.layers:
        return _Stack([make_defense(registry, layer) for layer in spec.layers])
    made, signature = _instance(registry, spec, given=1), _signature(registry, spec)
    if not hasattr(made, "build"):
        if not callable(made) or isinstance(made, Detector):
            raise UserError(
                f"{spec.name} is not a defense. Write a function or an nn.Module from images to "
                "images, or a class with build(detector, context)."
            )
        made = _Function(made, str(spec))
    return _UserDefense(made, str(spec), signature) if signature else made


def make_attack(registry: Registry, spec: Spec) -> Attack:
    made, signature = _instance(registry, spec, given=2), _signature(registry, spec)
    if not hasattr(made, "fit"):
        if not callable(made):
            raise UserError(
                f"{spec.name} is not an attack. Write a function loss(candidates, targets), "
                "or a class with fit(victim, context)."
            )
        made = Descent(Objective("plugin", made))
    return _UserAttack(made, str(spec), signature) if signature else made


def make_detector(registry: Registry, spec: Spec) -> Detector:
    made = _instance(registry, spec, given=0)
    if isinstance(made, partial):
        with _running(spec):
            made = made()
    signature = _signature(registry, spec)
    return _signed(made, spec.name, signature) if signature else made


def _instance(registry: Registry, spec: Spec, given: int) -> Any:
    """A class gets its options when it is made, and a function when it is called."""
    with _running(spec):
        target = registry.resolve(spec)
        if inspect.isclass(target) or (
            isinstance(target, partial) and inspect.isclass(target.func)
        ):
            return target(**arguments(target, spec))
        if inspect.isroutine(target) or isinstance(target, partial):
            if len(inspect.signature(target).parameters) < given:
                wanted = "images" if given == 1 else "candidates and targets"
                raise UserError(f"As a {registry.kind}, {spec.name} must take {wanted}.")
            return partial(target, **arguments(target, spec, given))
    if spec.options:
        raise UserError(f"{spec.name} is an object, so it takes no options. Name its class.")
    return target


@contextmanager
def _running(spec: Spec) -> Iterator[None]:
    """Seeded, so that a module made with random weights is the same one in every process."""
    try:
        with seeded("making"):
            yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot make {spec}.\n{explain(error)}") from error


def _signature(registry: Registry, spec: Spec) -> str:
    return "" if spec.name in registry.built_in else digest(registry.key(spec))


def _signed(detector: object, name: str, signature: str) -> Detector:
    """The detector, with the plugin's source in its fingerprint."""
    if not isinstance(detector, Detector):
        raise UserError(f"{name} must give a patchbench.Detector, not {type(detector).__name__}.")
    signed = copy.copy(detector)
    classes = getattr(signed, "classes", None) or getattr(signed.wrapped(), "classes", None)
    if not classes or isinstance(classes, str):
        raise UserError(f'{name}: set the detector\'s `classes` to names, such as ("person",).')
    signed.classes = tuple(map(class_name, classes))
    # A function's name holds its file's, and the fingerprint must not depend on where that lies.
    own = "" if isinstance(signed, Preprocessed) and signed.name == name else signed.identity
    signed.identity = own + signature
    return signed


class _Function(Defense):
    def __init__(self, transform: Transform, name: str) -> None:
        self._transform, self._name = transform, name

    def build(self, detector: Detector, context: Context) -> Detector:
        return Preprocessed(detector, self._transform, self._name)


class _UserMethod(Method):
    """It need not inherit from anything."""

    def __init__(self, made: Any, name: str, signature: str) -> None:
        self.made, self._name, self._signature = made, name, signature
        self.version = getattr(made, "version", 1)

    def unsupported(self, detector: Detector) -> str | None:
        ask: Callable[[Detector], str | None] = getattr(self.made, "unsupported", lambda _: None)
        return ask(detector)

    def needs(self, setup: Setup) -> Sequence[Step]:
        signed = replace(setup, context=self._signed(setup.context))
        return self.made.needs(signed) if isinstance(self.made, Method) else ()

    def cost(self, setup: Setup) -> Cost:
        return self.made.cost(setup) if isinstance(self.made, Method) else Cost()

    def _signed(self, context: Context) -> Context:
        return replace(context, plugin=self._signature)


class _UserDefense(_UserMethod, Defense):
    def build(self, detector: Detector, context: Context) -> Detector:
        if isinstance(self.made, _Function):
            return _signed(self.made.build(detector, context), self._name, self._signature)
        # What it learns may lie in no weight, so all that it could learn from is in its identity.
        suite, seen = context.suite, {context.i0.fingerprint}

        def training_data() -> list[Dataset]:
            seen.update(dataset.fingerprint for dataset in context.training_data())
            return context.training_data()

        # It gets a copy, so that no slip of its own can change the figures of other cells.
        with seeded("building", context.seed):
            watched = replace(self._signed(context), training_data=training_data)
            built = self.made.build(copy.deepcopy(detector), watched)
        settings = suite.rules, threat_key(suite.threat), context.seed, detector.fingerprint()
        return _signed(built, self._name, digest(self._signature, sorted(seen), settings))


class _UserAttack(_UserMethod, Attack):
    def fit(self, victim: Victim, context: Context) -> Patches:
        with seeded("attacking", context.seed):
            made = self.made.fit(copy.deepcopy(victim), self._signed(context))
        if isinstance(made, Patches):
            return made
        return Patches(made if isinstance(made, list | tuple) else [made])


class _Stack(Defense):
    """Images pass through the layers from left to right, into the retrained detector."""

    def __init__(self, layers: list[Defense]) -> None:
        retraining = [d for d in layers if isinstance(getattr(d, "made", d), Retraining)]
        self._inside_out = retraining + [d for d in reversed(layers) if d not in retraining]

    def unsupported(self, detector: Detector) -> str | None:
        return next(filter(None, (d.unsupported(detector) for d in self._inside_out)), None)

    def needs(self, setup: Setup) -> Sequence[Step]:
        return self._inside_out[0].needs(setup)

    def cost(self, setup: Setup) -> Cost:
        return sum((layer.cost(setup) for layer in self._inside_out), Cost())

    def build(self, detector: Detector, context: Context) -> Detector:
        for layer in self._inside_out:
            detector = layer.build(detector, context)
        return detector
