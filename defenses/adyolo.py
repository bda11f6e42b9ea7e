"""Ad-YOLO (Ji, Feng, Xie, Xiang and Liu, 2021): the detector learns one more class, "patch"."""

from collections.abc import Sequence

from patchbench.attacks.inria_patch import InriaPatch, InriaPatchSteps, PastePatches
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.weights import load_yolov2
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Retraining, Setup
from patchbench.benchmark.methods.steps import Step
from patchbench.benchmark.threat.placement import PATCH_CLASS


class AdYOLO(Retraining):
    def needs(self, setup: Setup) -> Sequence[Step]:
        return InriaPatchSteps(setup).patches("P0")

    def build(self, detector: Detector, context: Context) -> Detector:
        source = InriaPatch(detector, context)
        if source.shipped and source.shipped.patch_set.rounds == source.rounds:
            return load_yolov2(SHIPPED / "adyolo.safetensors")
        # Patched images join the clean ones. In their place, they would cost clean AP.
        usual = context.suite.defense_training
        recipe = usual.model_copy(update={"i0_repeats": 2 * usual.i0_repeats})
        edit = PastePatches(source.patches("P0"), context.suite.threat, share=0.5)
        return context.train(source.base.with_class(PATCH_CLASS), recipe, edit)
