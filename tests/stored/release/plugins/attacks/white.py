import torch


class White:
    def fit(self, victim, context):
        return torch.ones(3, 4, 4)
