"""Measures each matrix's curvature, a transformer block at a time: forward, then back.

Labels are drawn from the model's own output, so squared gradients estimate the Fisher information, which is the
curvature of KL divergence. For a matrix with input x and gradient g at its output, H is the mean of |g|^2 x x' / 2.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..observer import Advance, stage
from ..planning.statistics import Curvature
from ..targets.model import Role, Slot
from .network import Network
from .sampling import draw

_BATCH_TOKENS = 1024
_LOGIT_ROWS = 512
_STRIP = 192


class _Sums:
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.hessian, self.rows = torch.zeros(shape[1], shape[1], device=device), torch.zeros(shape[0], device=device)
        self._mass = torch.zeros(2, dtype=torch.float64, device=device)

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

    def curvature(self, tokens: int) -> Curvature:
        shares = self.rows / self.rows.sum().clamp(min=1e-30)
        samples = float(self._mass[0] ** 2 / self._mass[1].clamp(min=1e-300))
        return Curvature((self.hessian / (2 * tokens)).cpu().numpy(), shares.cpu().numpy(), samples)


class Sweep:
    """Holds one block's Hessians and one layer of gradients. Each block's inputs wait in `scratch`."""

    def __init__(self, network: Network, tokens: Tensor, scratch: Path, generator: torch.Generator) -> None:
        self._network, self._scratch, self._generator = network, scratch, generator
        self._batches = torch.split(tokens.to(network.device), max(_BATCH_TOKENS // tokens.shape[1], 1))
        self._count = tokens.numel()
        self._calls: dict[tuple[int, int], tuple[tuple[Any, ...], dict[str, Any]]] = {}
        # Many rows at once suit the matrix product, and a few at a time keep the softmax in the cache.
        self._logits = network.head.new_empty(_LOGIT_ROWS, len(network.head))
        self._gradients: list[Tensor] = []

    def curvatures(self, slots: Sequence[Slot]) -> Iterator[tuple[Slot, Curvature]]:
        """Where `slots` has no head, the embedding is measured in both its uses."""
        network, layers = self._network, len(self._network.blocks)
        embedding, head = (next((s for s in slots if s.role == role), None) for role in (Role.EMBEDDING, Role.HEAD))
        assert embedding
        outer = _Sums(embedding.shape, network.device)
        with stage("Reading", self._count, "tokens") as advance:
            self._forward(outer, advance)
        if head:
            yield head, outer.curvature(self._count)
            outer = _Sums(embedding.shape, network.device)

        with stage("Sweeping", layers, "blocks") as advance:
            for layer in reversed(range(layers)):
                sums = {slot: _Sums(slot.shape, network.device) for slot in slots if slot.layer == layer}
                self._backward(layer, sums)
                yield from ((slot, found.curvature(self._count)) for slot, found in sums.items())
                advance(1)

        # A lookup's error is in the row of its token, and meets the gradient where a matrix's meets the input.
        before, uses = outer.hessian.trace(), torch.zeros_like(outer.rows)
        for batch, gradient in zip(self._batches, self._gradients, strict=True):
            outer.add(gradient.flatten(0, 1))
            uses.index_add_(0, batch.flatten(), gradient.flatten(0, 1).square().sum(1))
        outer.add_rows(uses, before)
        yield embedding, outer.curvature(self._count)

    def _inputs(self, layer: int, batch: int) -> Path:
        return self._scratch / f"{layer}-{batch}.pt"

    def _forward(self, head: _Sums, advance: Advance) -> None:
        """Keeps each block's input and arguments, and leaves the gradient at the last block's output."""
        network, last = self._network, []
        layer_of = {block: layer for layer, block in enumerate(network.blocks)}

        def keep(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            torch.save(args[0], saved := io.BytesIO())  # Given a path, it reports a full disk as a RuntimeError.
            self._inputs(layer_of[block], len(self._gradients)).write_bytes(saved.getbuffer())
            self._calls[layer_of[block], len(args[0])] = args[1:], kwargs

        uses = torch.zeros_like(head.rows)
        with ExitStack() as hooks:
            for block in network.blocks:
                hooks.enter_context(block.register_forward_pre_hook(keep, with_kwargs=True))
            hooks.enter_context(network.final_norm.register_forward_pre_hook(lambda _, args: last.append(args[0])))
            for batch in self._batches:
                network.hidden(batch)
                with torch.enable_grad():
                    output = last[-1].detach().requires_grad_()
                    normed = network.final_norm(output)
                parts = [self._through_head(rows, head, uses) for rows in normed.flatten(0, 1).split(_LOGIT_ROWS)]
                self._gradients += torch.autograd.grad(normed, output, torch.cat(parts).view_as(normed))
                last.clear()
                advance(batch.numel())
        head.add_rows(uses, torch.zeros((), device=network.device))

    def _through_head(self, hidden: Tensor, head: _Sums, uses: Tensor) -> Tensor:
        """At the head itself the expected squared gradient is known, p (1 - p), and needs no label."""
        weights, probabilities = self._network.head, self._logits[: len(hidden)]
        torch.mm(hidden, weights.T, out=probabilities)
        drawn, variances = [], []
        for rows in probabilities.split(16):  # type: ignore[no-untyped-call]
            rows.copy_(fresh := rows.softmax(-1))
            variance = torch.addcmul(fresh, fresh, fresh, value=-1).clamp_(min=0)
            uses += variance.sum(0)
            variances.append(variance.sum(1, keepdim=True))
            drawn.append(draw(fresh, self._generator))
        head.add(hidden * torch.cat(variances).sqrt())
        return probabilities @ weights - weights[torch.cat(drawn)]

    def _backward(self, layer: int, sums: dict[Slot, _Sums]) -> None:
        def watch(found: _Sums) -> Any:
            def on_forward(module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
                def on_gradient(gradient: Tensor) -> None:
                    squares = gradient.reshape(-1, gradient.shape[-1]).square()
                    found.rows += squares.sum(0)
                    found.add(args[0].detach().reshape(len(squares), -1) * squares.sum(1, keepdim=True).sqrt())

                output.register_hook(on_gradient)  # type: ignore[no-untyped-call]

            return on_forward

        with ExitStack() as hooks:
            for slot, found in sums.items():
                hooks.enter_context(self._network.module(slot).register_forward_hook(watch(found)))
            for batch, gradient in enumerate(self._gradients):
                inputs = torch.load(self._inputs(layer, batch)).requires_grad_()
                self._inputs(layer, batch).unlink()
                args, kwargs = self._calls[layer, len(inputs)]
                with torch.enable_grad():
                    output = self._network.blocks[layer](inputs, *args, **kwargs)
                (self._gradients[batch],) = torch.autograd.grad(output, inputs, gradient)
