"""Ids rest on what is stated, and not on Python's names or on the settings that happen to exist."""

import copy

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.hashing import digest


def test_renaming_a_class_changes_no_fingerprint(m0):
    renamed = copy.copy(m0)
    renamed.__class__ = type("Renamed", (type(m0),), {})
    assert renamed.fingerprint() == m0.fingerprint()


def test_a_new_setting_moves_a_board_only_once_it_is_changed():
    class Later(Scoring):
        most_boxes: int = 100

    suite = load_suite("inria").under(1)
    same, changed = (suite.model_copy(update={"scoring": Later(most_boxes=n)}) for n in (100, 5))
    assert digest(suite.rules) == digest(same.rules) != digest(changed.rules)


def test_any_change_to_a_weight_changes_the_fingerprint(m0):
    model = copy.deepcopy(m0)
    fingerprints = [model.fingerprint()]
    for bias in (model.head.bias.detach(), model.head.bias.data):
        bias[0] += 1
        fingerprints.append(model.fingerprint())
    assert len(set(fingerprints)) == 3
