"""Measures each matrix's Hessian, a transformer block at a time: forward, then back.

Labels are drawn from the model's own output, so squared gradients estimate the Fisher information, which is the
Hessian of KL divergence. For a matrix with input x and gradient g at its output, H is the mean of |g|^2 x x' / 2.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..models.parameters import HEAD, Parameter
from ..planning.statistics import MatrixStatistics
from .network import Network
from .progress import Progress
from .sampling import draw
from .sizes import BATCH_TOKENS, LOGIT_ROWS

_STRIP = 192


class _Sums:
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.hessian, self.rows = torch.zeros(shape[1], shape[1], device=device), torch.zeros(shape[0], device=device)
        self._mass = torch.zeros(2, dtype=torch.float64, device=device)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.hessian, self.rows, self._mass]

    def add(self, vectors: Tensor) -> None:
        """Adds v v' for each row v; to the lower triangle only, in strips."""
        for first in range(0, len(self.hessian), _STRIP):
            end = first + _STRIP
            self.hessian[first:end, :end].addmm_(vectors[:, first:end].T, vectors[:, :end])
        mass = vectors.norm(dim=1).double().square()
        self._mass += torch.stack([mass.sum(), mass.square().sum()])

    def add_rows(self, amounts: Tensor, since: Tensor) -> None:
        """Shares out among the rows what the trace has gained, so that two uses of one matrix weigh rightly."""
        self.rows += amounts / amounts.sum().clamp(min=1e-30) * (self.hessian.trace() - since)

    def statistics(self, tokens: int) -> MatrixStatistics:
        shares = self.rows / self.rows.sum().clamp(min=1e-30)
        samples = float(self._mass[0] ** 2 / self._mass[1].clamp(min=1e-300))
        return MatrixStatistics((self.hessian / (2 * tokens)).cpu().numpy(), shares.cpu().numpy(), samples)


class Sweep:
    """Holds one block with its Hessians, and one layer of states or gradients. Each block's inputs wait on the disk."""

    def __init__(self, network: Network, tokens: Tensor, points: Tensor, progress: Progress) -> None:
        """`points` has a uniform number for each token, from which its label is drawn."""
        self._network, self._progress, self._count = network, progress, tokens.numel()
        flow = torch.empty(*tokens.shape, network.embedding.shape[1], device=network.device)
        each = max(BATCH_TOKENS // tokens.shape[1], 1)
        self._batches, self._flow, self._points = (torch.split(one, each) for one in (tokens, flow, points))
        self._outer = _Sums(network.embedding.shape, network.device)
        self._uses = torch.zeros_like(self._outer.rows)
        self._state = [tokens, flow, self._uses, *self._outer.tensors]

    def statistics(self, parameters: Sequence[Parameter]) -> Iterator[tuple[Parameter, MatrixStatistics]]:
        """Where `parameters` has no head, the embedding is measured in both its uses."""
        network, outer, layers = self._network, self._outer, len(self._network.blocks)
        self._forward()
        yield from self._turn(next((one for one in parameters if one.role == HEAD), None))
        for step in self._progress.steps("Sweeping", layers, "blocks", self._state):
            layer = layers - 1 - step
            sums = {one: _Sums(one.shape, network.device) for one in parameters if one.layer == layer}
            self._backward(layer, sums)
            for parameter in list(sums):
                yield parameter, sums.pop(parameter).statistics(self._count)

        # A lookup's error is in the row of its token, and meets the gradient where a matrix's meets the input.
        before, uses = outer.hessian.trace(), torch.zeros_like(outer.rows)
        for batch, gradient in zip(self._batches, self._flow, strict=True):
            outer.add(gradient.flatten(0, 1) * network.embedding_scale)
            uses.index_add_(0, batch.flatten(), gradient.flatten(0, 1).square().sum(1))
        outer.add_rows(uses, before)
        yield network.embedding, outer.statistics(self._count)

    def _forward(self) -> None:
        network = self._network
        for layer in self._progress.steps("Reading", len(network.blocks), "blocks", self._state):
            if not layer:
                network.embed(self._batches, self._flow)
            with network.holding(network.layers[layer]):
                for states in self._flow:
                    self._progress.append(f"inputs-{layer}", states)
                    states.copy_(network.through(layer, states))

    def _turn(self, head: Parameter | None) -> Iterator[tuple[Parameter, MatrixStatistics]]:
        """Through the head and back: the last block's outputs become the gradients there."""
        network, outer, weights, logits = self._network, self._outer, None, torch.empty(0)
        for batch in self._progress.steps("Predicting", len(self._flow), "batches", self._state):
            if weights is None:
                weights = network.read(network.head or network.embedding)
                # Many rows at once suit the matrix product, and a few at a time keep the softmax in the cache.
                logits = weights.new_empty(LOGIT_ROWS, len(weights))
            with torch.enable_grad():
                normed = network.final_norm(output := self._flow[batch].detach().requires_grad_())
            runs = zip(
                *(torch.split(one.flatten(0, 1), LOGIT_ROWS) for one in (normed, self._points[batch])), strict=True
            )
            parts = [self._through_head(hidden, points, weights, logits[: len(hidden)]) for hidden, points in runs]
            self._flow[batch].copy_(torch.autograd.grad(normed, output, torch.cat(parts).view_as(normed))[0])
            if batch + 1 == len(self._flow):
                outer.add_rows(self._uses, torch.zeros((), device=network.device))
                if head:
                    yield head, outer.statistics(self._count)
                    for tensor in outer.tensors:
                        tensor.zero_()

    def _through_head(self, hidden: Tensor, points: Tensor, weights: Tensor, probabilities: Tensor) -> Tensor:
        """At the head itself the expected squared gradient is known, p (1 - p), and needs no label."""
        torch.mm(hidden, weights.T, out=probabilities)
        drawn, variances = [], []
        for rows, own in zip(torch.split(probabilities, 16), torch.split(points, 16), strict=True):
            rows.copy_(fresh := rows.softmax(-1))
            variance = torch.addcmul(fresh, fresh, fresh, value=-1).clamp_(min=0)
            self._uses += variance.sum(0)
            variances.append(variance.sum(1, keepdim=True))
            drawn.append(draw(fresh, own))
        self._outer.add(hidden * torch.cat(variances).sqrt())
        return probabilities @ weights - weights[torch.cat(drawn)]

    def _backward(self, layer: int, sums: dict[Parameter, _Sums]) -> None:
        def watch(found: _Sums) -> Any:
            def on_forward(module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
                def on_gradient(gradient: Tensor) -> None:
                    squares = gradient.reshape(-1, gradient.shape[-1]).square()
                    found.rows += squares.sum(0)
                    found.add(args[0].detach().reshape(len(squares), -1) * squares.sum(1, keepdim=True).sqrt())

                output.register_hook(on_gradient)  # type: ignore[no-untyped-call]

            return on_forward

        network, offset = self._network, 0
        with network.holding(network.layers[layer]), ExitStack() as hooks:
            for parameter, found in sums.items():
                hooks.enter_context(network.module(parameter).register_forward_hook(watch(found)))
            for gradient in self._flow:
                self._progress.read(f"inputs-{layer}", inputs := torch.empty_like(gradient), offset=offset)
                offset += inputs.nbytes
                with torch.enable_grad():
                    output = network.through(layer, inputs.requires_grad_())
                gradient.copy_(torch.autograd.grad(output, inputs, gradient)[0])
        self._progress.forget(f"inputs-{layer}")
