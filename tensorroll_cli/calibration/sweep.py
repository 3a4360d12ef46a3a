"""Measures each matrix's Hessian, a stage of the model at a time: forward, then back.

Labels are drawn from the model's own output, so squared gradients estimate the Fisher information, which is the
Hessian of KL divergence. For a matrix with input x and gradient g at its output, H is the mean of |g|^2 x x' / 2.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..statistics.file import MeasuredMatrix, rank_for
from .experts import SharedTokens
from .network import Network
from .products import Product
from .progress import SavedSteps
from .sampling import draw
from .sizes import BATCH_TOKENS, LOGIT_ROWS, tokens_through
from .sums import Sums


class Measured(NamedTuple):
    name: str
    """Of the model's parameter."""
    number: int
    """Within its stack."""
    values: Tensor
    statistics: MeasuredMatrix
    reached: bool = True
    """By a token of its own."""


class Sweep:
    """Holds one stage with its Hessians, and one layer of states or gradients. Each stage's inputs wait on the disk."""

    def __init__(
        self, network: Network, tokens: Tensor, points: Tensor, progress: SavedSteps, recorded: bool = False
    ) -> None:
        """`points` has a uniform number for each token, from which its label is drawn. The inputs of the stages after
        the first may have been `recorded` already. On the disk, they are [positions, sequences, width]."""
        self._recorded = recorded
        self._network, self._progress, self._count = network, progress, tokens.numel()
        flow = torch.empty(*tokens.shape, network.shapes[network.embedding][1], device=network.device)
        each = max(BATCH_TOKENS // tokens.shape[1], 1)
        self._batches, self._flow, self._points = (torch.split(tensor, each) for tensor in (tokens, flow, points))
        self._like = torch.empty(0, dtype=network.dtype, device=network.device)
        shape = network.shapes[network.embedding]
        self._outer = Sums(shape, rank_for(shape, expert=False), self._like)
        self._uses = torch.zeros_like(self._outer.rows)
        self._whole_flow, self._state = flow, [tokens, flow, self._uses, *self._outer.tensors]

    def statistics(self, tied: bool) -> Iterator[Measured]:
        """An embedding that is `tied` to the head is measured in both its uses."""
        network, outer, count = self._network, self._outer, len(self._network.stages)
        self._forward()
        yield from self._turn(tied)
        for step in self._progress.steps("Sweeping", count, "stages", self._state):
            yield from self._backward(count - 1 - step)

        for batch, gradient in zip(self._batches, self._flow, strict=True):
            outer.add_lookup(batch, gradient * network.embedding_scale, len(batch))
        statistics, name = outer.statistics(self._count), network.embedding
        yield Measured(name, 0, network.exact(name, network.read(name)), statistics)

    def _forward(self) -> None:
        network = self._network
        first = (len(network.stages) - 1) * self._recorded
        for step in self._progress.steps("Reading", len(network.stages) - first, "stages", self._state):
            if not step:
                network.embed(self._batches, self._flow)
            for position in self._whole_flow.unbind(1):
                self._progress.append(f"inputs-{step}", position)
            stage = network.stages[first + step]
            with network.holding(stage.held), network.computing():
                for batch, (tokens, states) in enumerate(zip(self._batches, self._flow, strict=True)):
                    states.copy_(stage.run(tokens, self._inputs(first, batch) if first else states))

    def _inputs(self, at: int, batch: int) -> Tensor:
        (sequences, length, width), each = self._flow[batch].shape, len(self._flow[0])
        states, gap = torch.empty(length, sequences, width), len(self._whole_flow) - sequences
        self._progress.read(f"inputs-{at}", *states, offset=4 * width * each * batch, gap=4 * width * gap)
        return states.transpose(0, 1).contiguous().to(self._network.device)

    def _turn(self, tied: bool) -> Iterator[Measured]:
        """Through the head and back: the last stage's outputs become the gradients there."""
        network, outer, weights, logits = self._network, self._outer, None, torch.empty(0)
        for batch in self._progress.steps("Predicting", len(self._flow), "batches", self._state):
            if weights is None:
                weights = network.read(network.head)
                # Many rows at once suit the matrix product, and a few at a time keep the softmax in the cache.
                logits = torch.empty(LOGIT_ROWS, len(weights), device=network.device)
            runs = (torch.split(tensor[batch].flatten(0, 1), LOGIT_ROWS) for tensor in (self._flow, self._points))
            for hidden, points in zip(*runs, strict=True):
                hidden.copy_(self._through_head(hidden, points, weights, logits[: len(hidden)]))
            if batch + 1 == len(self._flow):
                # Like a lookup, the head adds as much to the rows as to the trace, so that both uses weigh rightly.
                outer.rows += self._uses / self._uses.sum().clamp(min=1e-30) * outer.trace
                if not tied:
                    yield Measured(network.head, 0, network.exact(network.head, weights), outer.statistics(self._count))
                    for tensor in outer.tensors:
                        tensor.zero_()

    def _through_head(self, hidden: Tensor, points: Tensor, weights: Tensor, gradients: Tensor) -> Tensor:
        """At the head itself the expected squared gradient is known, p (1 - p), and needs no label."""
        logits, variances = self._network.logits, []
        logits.of(hidden, weights, out=gradients)
        for rows, row_points in zip(torch.split(gradients, 16), torch.split(points, 16), strict=True):
            slope = 1 - (rows / logits.cap).square() if logits.cap else None
            fresh = rows.softmax(-1)
            rows.copy_(fresh)
            variance = torch.addcmul(fresh, fresh, fresh, value=-1).clamp_(min=0)
            rows[torch.arange(len(rows)), draw(fresh, row_points)] -= 1
            if slope is not None:
                rows *= slope
                variance *= slope.square()
            self._uses[: len(weights)] += variance.sum(0)[: len(self._uses)]
            variances.append(variance.sum(1, keepdim=True))
        self._outer.add(hidden * (logits.scale * torch.cat(variances).sqrt()))
        return (gradients.to(weights.dtype) @ weights).float().mul_(logits.scale)

    def _backward(self, at: int) -> Iterator[Measured]:
        network, stage = self._network, self._network.stages[at]
        stacks = {name: network.stacks[name] for name in measured_in(network, at)}
        sums = {
            (name, number): Sums(
                stack.shape, stack.rank, self._like, tokens_through(stack, network.config, self._count)
            )
            for name, stack in stacks.items()
            for number in range(stack.length)
        }

        def watch(product: Product) -> None:
            gathered, inputs, outputs = (
                sums.get((product.name, product.number)),
                product.inputs.detach(),
                product.outputs,
            )
            sequences = len(tokens) if product.stack.length == 1 else None

            def on_gradient(gradient: Tensor | None) -> None:
                """It must not refer to the result that holds it, or neither would ever be freed."""
                if gathered and gradient is not None and gradient.numel():
                    add = gathered.add_product if inputs.is_floating_point() else gathered.add_lookup
                    add(inputs, outputs(gradient), sequences)

            if product.result.requires_grad and product.stack == stacks.get(product.name):
                product.result.register_hook(on_gradient)  # type: ignore[no-untyped-call]
                leaves.extend([product.result] * product.result.is_leaf)

        with network.holding(stage.held):
            shared_tokens = SharedTokens(network, sums, self._count)
            with shared_tokens.collecting():
                for batch, (tokens, gradient) in enumerate(zip(self._batches, self._flow, strict=True)):
                    states = self._inputs(at, batch)
                    leaves = [states]
                    with torch.enable_grad(), network.computing(), network.watching(watch):
                        output = stage.run(tokens, states.requires_grad_())
                    gradient.copy_(torch.autograd.grad(output, leaves, gradient, allow_unused=True)[0])
            idle = {key for key, gathered in sums.items() if not gathered.count}
            shared_tokens.show_to_every_expert()
            for name, stack in stacks.items():
                values = network.exact(name, network.values(name))
                for number in range(stack.length):
                    statistics = sums.pop((name, number)).statistics(self._count)
                    yield Measured(name, number, stack.matrix(values, number), statistics, (name, number) not in idle)
        self._progress.forget(f"inputs-{at}")


def measured_in(network: Network, at: int) -> list[str]:
    """A stage's matrices. The last also takes those outside the blocks, which it mostly is the one to use."""
    outside = network.resident if at + 1 == len(network.stages) else ()
    return [name for name in (*network.stages[at].held, *outside) if name in network.stacks]
