"""Attacks in each of their forms. Try: patchbench check examples/my_attacks.py:top_scores"""

import torch

import patchbench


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


class Holed(patchbench.PixelPatch):
    def worn(self):
        """Each step greys out a square, so that no one part of the patch does all the work."""
        patch, (top, left) = self.forward(), torch.randint(30, (2,)).tolist()
        patch[:, top : top + 19, left : left + 19] = 0.5
        return patch


class Cutout:
    """A module that renders the patch can change how it is shown while it is fitted."""

    def fit(self, victim, context):
        objective = patchbench.Objective("hide each person", patchbench.per_person_loss)
        start = Holed(torch.full((3, 48, 48), 0.5))
        return context.fit_patch(victim.defended, objective, start=start).patch
