"""A job's detectors and scores. Unlike the `Context` that it hands out, it can see test data."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import fmean

from torch import Tensor

from patchbench.benchmark.config.registry import Registry
from patchbench.benchmark.config.settings import Position
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.store import NotStoredError, Store
from patchbench.benchmark.data.dataset import UNLABELLED, Annotation, Dataset, Truth
from patchbench.benchmark.data.formats.voc import VOC_CLASSES
from patchbench.benchmark.data.frames import Frames, stack
from patchbench.benchmark.data.splits import Splits
from patchbench.benchmark.detectors.base import Detector, Learner, trainable
from patchbench.benchmark.detectors.latency import detection_seconds
from patchbench.benchmark.detectors.networks import BODIES
from patchbench.benchmark.detectors.randomness import DRAWS, is_random
from patchbench.benchmark.detectors.seen import refuse_seen
from patchbench.benchmark.detectors.weights import Card, save_weights, untrained
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods import evaluation
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.evaluation import Evaluation
from patchbench.benchmark.methods.per_image import PerImageAttack, fitted_to_each
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.plugins.adapters import make_attack, make_defense, make_detector
from patchbench.benchmark.plugins.probing import Probe
from patchbench.benchmark.run.job import Job
from patchbench.benchmark.threat.patches import Worn

_LATENCY_REPEATS = 5


class Workbench:
    def __init__(self, job: Job) -> None:
        self.job, self.suite, self.compute = job, job.suite, Compute.choose(job.device)
        self._last_built: dict[Spec, Detector] = {}
        self._latencies: dict[Spec, tuple[float, float]] = {}
        self.defense = cache(partial(make_defense, job.defenses))
        self.attacker = cache(partial(make_attack, job.attacks))

    @cached_property
    def splits(self) -> Splits:
        if self.suite.data.labels != "detector":
            return self.job.splits
        detector = self._named(self.suite.detector) if self.suite.detector else None
        context = self._context(Dataset("", UNLABELLED, ()), list)
        return replace(self.job.splits, label=partial(_model_labelled, detector, context))

    @cached_property
    def context(self) -> Context:
        """For building detectors and defenses."""
        return self._context(self.splits.i0, self.splits.training)

    @cached_property
    def attacking(self) -> Context:
        return replace(self.context, seed=self.job.seeds.fitting)

    @cached_property
    def testing(self) -> Context:
        """For scoring. Test images are decoded into a cache that no attack or defense holds."""
        return replace(self.context, seed=self.job.seeds.scoring, frames=Frames())

    @cached_property
    def detector(self) -> Detector:
        """The undefended detector: the one that the suite names, or one trained by its recipe."""
        suite = self.suite
        if suite.detector:
            return self._named(suite.detector)
        self.splits.training()  # If any is missing, say so before downloading a backbone.
        store, body = self.job.store, suite.base_training.body
        # A dry run should not download a backbone to find out that nothing was trained.
        if suite.backbone or (store.read_only and not (store.root / "models").exists()):
            return self.context.train(trainable(self.stand_in), suite.base_training)
        start = untrained(body, suite.threat.target, self.context.seed, store.root / "downloads")
        return self.context.train(start, suite.base_training)

    @cached_property
    def stand_in(self) -> Detector:
        """The detector, or one of its shape if that would take training."""
        suite = self.suite
        if suite.detector:
            return self.detector
        if suite.backbone:
            return self._named(suite.backbone)
        return YOLOv2(BODIES[suite.base_training.body](), VOC_CLASSES)

    def defended(self, defense: Spec) -> Detector:
        if defense not in self._last_built:
            built = self.defense(defense).build(self.detector, self.context)
            self._last_built = {defense: built}
        return self._last_built[defense]

    def draws(self, defended: Detector, worn: Patches) -> int:
        """How many draws its scores need. It may be random only when it sees a patch."""
        exact, scoring = self.compute.exact, self.suite.scoring
        frozen, context = defended.frozen(exact), replace(self.testing, position=worn.position)
        shown = self.splits.i0.showing(self.suite.threat.target).samples[:1]
        for patches in ([], worn.pixels) if worn.pixels else ([],):
            image = stack(evaluation.attacked_frames(shown, patches, context), exact.device)
            if is_random(frozen, image, scoring):
                return DRAWS
        return 1

    def latency(self, defense: Spec) -> tuple[float, float]:
        """The seconds that it takes for an image, and that the undefended detector does."""
        if defense not in self._latencies:
            how = self.first_image(), self.suite.scoring, self.compute.exact, _LATENCY_REPEATS
            distinct = dict.fromkeys([self.defended(defense), self.detector])
            seconds = detection_seconds(list(distinct), *how)
            self._latencies[defense] = seconds[0], seconds[-1]
        return self._latencies[defense]

    def attack(self, defended: Detector, attack: Spec) -> Patches:
        return self.attack_with_figures(defended, attack)[0]

    def attack_with_figures(
        self, defended: Detector, attack: Spec
    ) -> tuple[Patches, dict[str, float]]:
        """If the attack names its patches: the strongest alone, and the AP on I1 under each."""
        attacker = self.attacker(attack)
        made = attacker.fit(Victim(self.detector, defended), self.attacking)
        made = made.accepted(f"The attack {attack}")
        if isinstance(attacker, PerImageAttack):
            made = replace(made, position="per-image")
        if not made.names:
            return made, {}
        alone = {
            name: replace(made, pixels=[patch], names=[name])
            for name, patch in zip(made.names, made.pixels, strict=True)
        }
        aps = {name: self._unseen_ap(defended, each) for name, each in alone.items()}
        return alone[min(aps, key=aps.__getitem__)], aps

    def worn(self, defended: Detector, attack: Spec, made: Patches, dataset: Dataset) -> Worn:
        """What goes on those images."""
        if made.position != "per-image":
            return made.pixels
        if not isinstance(attacker := self.attacker(attack), PerImageAttack):
            raise UserError(f'{attack} has no `fit_image`, so its position cannot be "per-image".')
        return fitted_to_each(attacker, made, defended, dataset, self.attacking, self.testing)

    def _unseen_ap(self, defended: Detector, made: Patches) -> float:
        target, unseen = self.suite.threat.target, self.splits.i1
        try:
            found = [
                self.evaluate(defended, unseen, made.pixels, made.position, draw)
                for draw in range(self.draws(defended, made))
            ]
        except NotStoredError as error:  # A dry run, which goes on to count the others.
            self.context.missing.setdefault(error.folder, Cost.of_scoring(len(unseen.samples)))
            return 0
        return fmean(each.score(target, self.suite.scoring).ap or 0 for each in found)

    def evaluate(
        self,
        detector: Detector,
        dataset: Dataset,
        patches: Worn = (),
        position: Position = "person",
        draw: int = 0,
    ) -> Evaluation:
        return _stored(detector, dataset, patches, replace(self.testing, position=position), draw)

    def refuse_seen(self, detector: Detector) -> None:
        refuse_seen(detector, self.splits.i1, exact=self.suite.data.fixed_camera)

    def first_image(self) -> Tensor:
        """A batch of one, for timing and probing."""
        frame = self.context.frames.load(self.splits.i0.samples[0], self.suite.scoring.image_size)
        return stack([frame], self.compute.device)

    def save_model(self, model: Detector, out: Path) -> Card:
        """Write a weights file, with its recipe and its clean AP on images that it has not seen.

        Of a defense that wraps the detector, its own trained network is written.
        """
        own = (
            m for m in model.children() if isinstance(m, Learner) and not isinstance(m, Detector)
        )
        saved = model if isinstance(model, YOLOv2) else next(own, None)
        if saved is None:
            raise UserError(f"A {type(model).__name__} has no weights file. It stays in the store.")
        self.refuse_seen(model)
        target, scoring = self.suite.threat.target, self.suite.scoring
        scores = {
            f"{target} AP on {data.name}": self.evaluate(model, data).score(target, scoring).ap
            for data in (self.splits.held_out, self.splits.i1)
        }
        body = saved.body if isinstance(saved, YOLOv2) else None
        card = Card(body=body, classes=saved.classes, recipe=dict(saved.recipe), scores=scores)
        save_weights(saved, out, card)
        return card

    def _context(self, i0: Dataset, training_data: Callable[[], list[Dataset]]) -> Context:
        job, suite = self.job, self.suite.changed({"data": {"i1": "", "all_classes": None}})
        given = job.store, self.compute, job.seeds.building, job.retrain
        return Context(suite, i0, training_data, *given, load_detector=self._named)

    @cached_property
    def _named(self) -> Callable[[str], Detector]:
        """No method, since a context holds it and must not lead back to the test data."""
        probe, target = Probe(self.suite.scoring, self.compute), self.suite.threat.target
        return partial(_load_detector, self.job.detectors, probe, self.job.store, target)


def _load_detector(
    registry: Registry, probe: Probe, store: Store, target: str, text: str
) -> Detector:
    detector = make_detector(registry, registry.parse(text, typed=False), probe, store)
    if target not in detector.classes:
        raise UserError(f"{text} has no class {target!r}. It has: {', '.join(detector.classes)}.")
    return detector


def _model_labelled(detector: Detector | None, context: Context, images: Dataset) -> Dataset:
    """What the undefended detector finds at the threshold stands in for labels."""
    if detector is None:
        raise UserError('With labels = "detector", the suite must name a trained detector.')
    target, scoring = context.suite.threat.target, context.suite.scoring
    context = replace(context, store=replace(context.store, read_only=False), frames=Frames())
    detections, samples = _stored(detector, images, (), context).detections, []
    for sample, found in zip(images.samples, detections, strict=True):
        sure = evaluation.in_own_pixels(found.sure(target, scoring.threshold), sample, scoring)
        truth = Truth.of(Annotation(target, box) for box, _, _ in sure.rows())
        samples.append(replace(sample, truth=truth))
    return replace(images, format="model-labelled", samples=samples)


def _stored(
    detector: Detector, dataset: Dataset, patches: Worn, context: Context, draw: int = 0
) -> Evaluation:
    """Stored, so that all of a defense's cells share its clean detections."""

    def make(folder: Path) -> None:
        evaluation.evaluate(detector, dataset, patches, context, draw=draw).save(
            folder / "detections.json"
        )

    key = evaluation.evaluation_key(detector, dataset, patches, context, draw)
    return Evaluation.load(context.store.fetch("detections", key, make) / "detections.json")
