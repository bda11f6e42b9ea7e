"""How well a patch that is fitted on one detector hides people from another."""

from collections.abc import Sequence

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.scoring.records import Record
from patchbench.leaderboard.markdown import render_markdown
from patchbench.leaderboard.tables import Section, Table, describe_protocol, number, short_name


def render_matrix(records: Sequence[Record]) -> str:
    unseen = sorted((record for record in records if record.split == "I1"), key=detector_name)
    aps = {(record.patch_fingerprint, detector_name(record)): record.ap for record in unseen}
    clean = {detector_name(record): record.clean_ap for record in unseen}
    noise = [record for record in unseen if record.attack == "noise"]
    fitted = [record for record in unseen if not record.rescored and record not in noise]
    patches = {"noise": noise[0]} | {
        f"fitted on {detector_name(record)}": record for record in fitted
    }
    rows = [["none", *map(number, clean.values())]] + [
        [name, *(number(aps.get((record.patch_fingerprint, detector))) for detector in clean)]
        for name, record in patches.items()
    ]
    described = describe_protocol(fitted[0].protocol, detector="as in the headings, undefended,")
    parts = (
        f"{described} Attack: {Spec.parse(fitted[0].attack).heading}.",
        Table(["Patch", *clean], rows),
    )
    return render_markdown([Section("Transfer between detectors", parts)])


def detector_name(record: Record) -> str:
    return short_name(record.protocol.detector)
