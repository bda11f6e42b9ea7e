"""An attack in each of its two forms. Try: patchbench check examples/my_attacks.py:top_scores"""

import torch


def top_scores(candidates, targets, count=10):
    """A loss for the shared loop, which pastes, transforms and finds a gradient for you."""
    return candidates.score_logits(targets.index).topk(count).values.mean()


class Chequers:
    """A class with `fit` makes its patch in any way that it likes."""

    def __init__(self, squares=6):
        self.squares = squares

    def fit(self, victim, context):
        place = torch.arange(48) * self.squares // 48
        return ((place[:, None] + place) % 2).float().expand(3, -1, -1)
