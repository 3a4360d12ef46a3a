"""Measures each matrix's Hessian, a stage of the model at a time: forward, then back.

Labels are drawn from the model's own output, so squared gradients estimate the Fisher information, which is the
Hessian of KL divergence. For a matrix with input x and gradient g at its output, H is the mean of |g|^2 x x' / 2.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..planning.statistics import MatrixStatistics
from .network import Network
from .products import Product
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

    def add_product(self, inputs: Tensor, gradient: Tensor) -> None:
        squares = gradient.reshape(-1, len(self.rows)).square()
        self.rows += squares.sum(0)
        self.add(inputs.reshape(len(squares), -1) * squares.sum(1, keepdim=True).sqrt())

    def add_lookup(self, tokens: Tensor, gradient: Tensor) -> None:
        """Its error is in the row of its token, and meets the gradient where a matrix's meets the input."""
        gradient = gradient.reshape(tokens.numel(), -1)
        self.rows.index_add_(0, tokens.flatten(), gradient.square().sum(1))
        self.add(gradient)

    def statistics(self, tokens: int) -> MatrixStatistics:
        shares = self.rows / self.rows.sum().clamp(min=1e-30)
        samples = float(self._mass[0] ** 2 / self._mass[1].clamp(min=1e-300))
        return MatrixStatistics((self.hessian / (2 * tokens)).cpu().numpy(), shares.cpu().numpy(), samples)


class Measured(NamedTuple):
    name: str
    """Of the model's parameter."""
    number: int
    """Within its stack."""
    values: Tensor
    statistics: MatrixStatistics


class Sweep:
    """Holds one stage with its Hessians, and one layer of states or gradients. Each stage's inputs wait on the disk."""

    def __init__(self, network: Network, tokens: Tensor, points: Tensor, progress: Progress) -> None:
        """`points` has a uniform number for each token, from which its label is drawn."""
        self._network, self._progress, self._count = network, progress, tokens.numel()
        flow = torch.empty(*tokens.shape, network.shapes[network.embedding][1], device=network.device)
        each = max(BATCH_TOKENS // tokens.shape[1], 1)
        self._batches, self._flow, self._points = (torch.split(one, each) for one in (tokens, flow, points))
        self._outer = _Sums(network.shapes[network.embedding], network.device)
        self._uses = torch.zeros_like(self._outer.rows)
        self._state = [tokens, flow, self._uses, *self._outer.tensors]

    def statistics(self, tied: bool) -> Iterator[Measured]:
        """An embedding that is `tied` to the head is measured in both its uses."""
        network, outer, count = self._network, self._outer, len(self._network.stages)
        self._forward()
        yield from self._turn(tied)
        for step in self._progress.steps("Sweeping", count, "stages", self._state):
            yield from self._backward(count - 1 - step)

        for batch, gradient in zip(self._batches, self._flow, strict=True):
            outer.add_lookup(batch, gradient * network.embedding_scale)
        yield Measured(network.embedding, 0, network.read(network.embedding), outer.statistics(self._count))

    def _forward(self) -> None:
        network = self._network
        for at in self._progress.steps("Reading", len(network.stages), "stages", self._state):
            if not at:
                network.embed(self._batches, self._flow)
            with network.holding((stage := network.stages[at]).held):
                for tokens, states in zip(self._batches, self._flow, strict=True):
                    self._progress.append(f"inputs-{at}", states)
                    states.copy_(stage.run(tokens, states))

    def _turn(self, tied: bool) -> Iterator[Measured]:
        """Through the head and back: the last stage's outputs become the gradients there."""
        network, outer, weights, logits = self._network, self._outer, None, torch.empty(0)
        for batch in self._progress.steps("Predicting", len(self._flow), "batches", self._state):
            if weights is None:
                weights = network.read(network.head)
                # Many rows at once suit the matrix product, and a few at a time keep the softmax in the cache.
                logits = weights.new_empty(LOGIT_ROWS, len(weights))
            runs = (torch.split(one[batch].flatten(0, 1), LOGIT_ROWS) for one in (self._flow, self._points))
            for hidden, points in zip(*runs, strict=True):
                hidden.copy_(self._through_head(hidden, points, weights, logits[: len(hidden)]))
            if batch + 1 == len(self._flow):
                # Like a lookup, the head adds as much to the rows as to the trace, so that both uses weigh rightly.
                outer.rows += self._uses / self._uses.sum().clamp(min=1e-30) * outer.hessian.trace()
                if not tied:
                    yield Measured(network.head, 0, weights, outer.statistics(self._count))
                    for tensor in outer.tensors:
                        tensor.zero_()

    def _through_head(self, hidden: Tensor, points: Tensor, weights: Tensor, gradients: Tensor) -> Tensor:
        """At the head itself the expected squared gradient is known, p (1 - p), and needs no label."""
        logits, variances = self._network.logits, []
        logits.of(hidden, weights, out=gradients)
        for rows, own in zip(torch.split(gradients, 16), torch.split(points, 16), strict=True):
            slope = 1 - (rows / logits.cap).square() if logits.cap else None
            rows.copy_(fresh := rows.softmax(-1))
            variance = torch.addcmul(fresh, fresh, fresh, value=-1).clamp_(min=0)
            rows[torch.arange(len(rows)), draw(fresh, own)] -= 1
            if slope is not None:
                rows *= slope
                variance *= slope.square()
            self._uses[: len(weights)] += variance.sum(0)[: len(self._uses)]
            variances.append(variance.sum(1, keepdim=True))
        self._outer.add(hidden * (logits.scale * torch.cat(variances).sqrt()))
        return (gradients @ weights).mul_(logits.scale)

    def _backward(self, at: int) -> Iterator[Measured]:
        network, stage, offset = self._network, self._network.stages[at], 0
        stacks = {name: network.stacks[name] for name in measured_in(network, at)}
        sums = {
            (name, number): _Sums(stack.shape, network.device)
            for name, stack in stacks.items()
            for number in range(stack.length)
        }

        def watch(product: Product) -> None:
            found, inputs, outputs = sums.get((product.name, product.number)), product.inputs.detach(), product.outputs

            def on_gradient(gradient: Tensor | None) -> None:
                if found and gradient is not None and gradient.numel():
                    (found.add_product if inputs.is_floating_point() else found.add_lookup)(inputs, outputs(gradient))

            if product.result.requires_grad and product.stack == stacks.get(product.name):
                product.result.register_hook(on_gradient)  # type: ignore[no-untyped-call]
                leaves.extend([product.result] * product.result.is_leaf)

        with network.holding(stage.held):
            for tokens, gradient in zip(self._batches, self._flow, strict=True):
                self._progress.read(f"inputs-{at}", states := torch.empty_like(gradient), offset=offset)
                offset += states.nbytes
                leaves = [states]
                with torch.enable_grad(), network.watching(watch):
                    output = stage.run(tokens, states.requires_grad_())
                gradient.copy_(torch.autograd.grad(output, leaves, gradient, allow_unused=True)[0])
            for name, number in list(sums):
                values = stacks[name].matrix(network.values(name), number)
                yield Measured(name, number, values, sums.pop((name, number)).statistics(self._count))
        self._progress.forget(f"inputs-{at}")


def measured_in(network: Network, at: int) -> list[str]:
    """A stage's matrices. The last also takes those outside the blocks, which it mostly is the one to use."""
    outside = network.resident if at + 1 == len(network.stages) else ()
    return [name for name in (*network.stages[at].held, *outside) if name in network.stacks]
