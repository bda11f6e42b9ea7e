"""Ad-YOLO (Ji, Feng, Xie, Xiang and Liu, 2021): the detector learns one more class, "patch"."""

from attacks.inria_patch import InriaPatch, PastePatches
from benchmark.catalogue import SHIPPED
from benchmark.context import Context
from benchmark.contracts import Defense
from benchmark.detectors.base import Detector, why_untrainable
from benchmark.detectors.weights import load_yolov2
from benchmark.placement import PATCH_CLASS


class AdYOLO(Defense):
    def unsupported(self, detector: Detector) -> str | None:
        return why_untrainable(detector)

    def build(self, detector: Detector, context: Context) -> Detector:
        source = InriaPatch(detector, context)
        if source.shipped and source.shipped.patch_set.rounds == source.rounds:
            return load_yolov2(SHIPPED / "adyolo.safetensors")
        # Patched images join the clean ones. In their place, they would cost clean AP.
        usual = context.suite.defense_training
        recipe = usual.model_copy(update={"i0_repeats": 2 * usual.i0_repeats})
        edit = PastePatches(source.patches("P0"), context.suite.threat, share=0.5)
        return context.train(source.base.with_class(PATCH_CLASS), recipe, edit)
