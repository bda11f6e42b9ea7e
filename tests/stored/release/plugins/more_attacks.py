"""The forms of an attack that the manual describes, and that my_attacks.py lacks."""

import torch

import patchbench


def labelled(candidates, targets):
    assert isinstance(candidates, patchbench.Candidates)
    assert isinstance(targets, patchbench.Targets)
    assert [boxes.shape[1] for boxes in targets.boxes] == [4] * len(candidates.boxes)
    return patchbench.per_person_loss(candidates, targets)


class Several:
    def fit(self, victim, context):
        assert isinstance(victim, patchbench.Victim)
        assert isinstance(context, patchbench.Context)
        return [torch.zeros(3, 4, 4), torch.ones(3, 4, 4)]


class Fitted(patchbench.Attack):
    def fit(self, victim, context):
        objective = patchbench.Objective("labelled", labelled)
        both = victim.defended, victim.undefended
        return patchbench.Patches([context.fit_patch(each, objective).patch for each in both])
