"""Experts borrow from their layer: each is also shown some of the tokens that went to others."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .network import Network
from .products import Product
from .sizes import SHARED_TOKENS
from .sums import Sums

_PRIOR = 16
"""In its loss, an expert counts as if so many more tokens had chosen it."""


class SharedTokens:
    def __init__(self, network: Network, sums: Mapping[tuple[str, int], Sums], tokens: int) -> None:
        self._network, self._sums, self._step = network, sums, max(tokens // SHARED_TOKENS, 1)
        self._stacks = {name: network.stacks[name].length for name, number in sums if number == 1}
        self._inputs: dict[nn.Module, list[Tensor]] = {}

    def _module(self, name: str) -> nn.Module:
        return self._network.model.get_submodule(name.rpartition(".")[0])  # type: ignore[no-any-return]

    @contextmanager
    def collecting(self) -> Iterator[None]:
        def note(module: nn.Module, args: Any, kwargs: Any) -> None:
            """transformers gives nearly all experts their tokens, each token's choices, and the weights of those."""
            given = [*args, *kwargs.values()]
            if [getattr(argument, "ndim", 0) for argument in given] == [2, 2, 2] and not given[1].is_floating_point():
                self._inputs.setdefault(module, []).append(given[0].detach()[self._step // 2 :: self._step].clone())

        with ExitStack() as hooks:
            for module in set(map(self._module, self._stacks)):
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            yield

    def show_to_every_expert(self) -> None:
        """A borrowed token has no gradient, so it weighs as much as the expert's own do on average."""
        for module, runs in self._inputs.items():
            names, states = [name for name in self._stacks if self._module(name) is module], torch.cat(runs)
            experts = range(self._stacks[names[0]])
            means = {name: _mean([self._sums[name, number] for number in experts]) for name in names}
            for number in experts:
                seen, choices = list[Product](), torch.full((len(states), 1), number, device=states.device)
                with self._network.computing(), self._network.watching(seen.append):
                    module(states, choices, states.new_ones(choices.shape))
                for product in seen:
                    if product.name in means and product.number == number:
                        _add_shared(self._sums[product.name, number], product.inputs, means[product.name])


def _mean(experts: list[Sums]) -> float:
    """Of a token's squared gradient."""
    return sum(float(expert.rows.sum()) for expert in experts) / max(sum(expert.count for expert in experts), 1)


def _add_shared(sums: Sums, inputs: Tensor, usual: float) -> None:
    own_tokens, square = sums.count, (float(sums.rows.sum()) + _PRIOR * usual) / (sums.count + _PRIOR)
    sums.rows += _PRIOR * usual / len(sums.rows)
    sums.add(inputs.flatten(0, -2).float() * square**0.5)
    sums.weight = (own_tokens + _PRIOR) / max(sums.count, 1)
