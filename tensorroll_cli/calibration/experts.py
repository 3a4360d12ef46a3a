"""A layer's experts as Linear modules. transformers stacks their matrices, where no hook can watch one expert."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..models.parameters import DOWN, GATE, UP, Parameter, Role


class Experts(nn.Module):
    def __init__(self, parameters: Sequence[Parameter], activation: Callable[[Tensor], Tensor]) -> None:
        """Its matrices have no values until they are loaded."""
        super().__init__()
        self._activation = activation
        self._matrices = {
            (one.expert.number, one.role): nn.Linear(one.shape[1], one.shape[0], bias=False, device="meta")
            for one in parameters
            if one.expert
        }

    def matrix(self, number: int, role: Role) -> nn.Module:
        return self._matrices[number, role]

    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """[tokens, width], with each token's experts and their weights as [tokens, k]. Each sees only its tokens."""
        order, each = chosen.flatten().argsort(stable=True), chosen.shape[1]
        routed, outputs = states.repeat_interleave(each, 0)[order].split(chosen.flatten().bincount().tolist()), []  # type: ignore[no-untyped-call]
        for number, own in enumerate(routed):
            if len(own):
                gate, up, down = (self.matrix(number, role) for role in (GATE, UP, DOWN))
                outputs.append(down(self._activation(gate(own)) * up(own)))
        return (torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape) * weights[..., None]).sum(1)  # type: ignore[no-untyped-call,no-any-return]
