"""One matrix's Hessian while it is gathered: the sum of v v' over a vector v for each token."""

import torch
from torch import Tensor

from ..formats.low_rank import AnyHessian
from ..statistics.file import MeasuredMatrix
from .sketch import strongest

_STRIP, _RUN = 256, 2048
_MOST_MEDIANS = 4
"""No sequence weighs more than so many typical ones. Now and then a model is near a tipping point on one, and the
gradient there, which only holds for tiny errors, would outweigh all the others together."""
_TOP_SHARE = 0.97
"""An expert sees no whole sequences, so its tokens' gradients are cut to this quantile. Set on granite-3.1-1b-a400m."""


def keeps_vectors(columns: int, rank: int | None, tokens: int) -> bool:
    """A wide Hessian is never formed if its vectors, in BF16, are smaller."""
    return rank is not None and tokens < 2 * columns


class Sums:
    def __init__(self, shape: tuple[int, ...], rank: int | None, like: Tensor, tokens: int | None = None) -> None:
        """Its products have the dtype and device of `like`. Without a count of `tokens`, `tensors` is all its state."""
        self._rank, self._dtype = rank, like.dtype
        side = 0 if tokens is not None and keeps_vectors(shape[1], rank, tokens) else shape[1]
        self._lower, self._vectors = torch.zeros(side, side, device=like.device), list[Tensor]()
        self._diagonal, self.rows = (torch.zeros(length, device=like.device) for length in shape[::-1])
        self._mass = torch.zeros(2, dtype=torch.float64)
        self._masses = torch.empty(0, device=like.device)
        self.count, self.weight = 0, 1.0
        """How many vectors it has, and what their sum is multiplied by."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self._lower, self._diagonal, self.rows, self._mass]

    @property
    def trace(self) -> float:
        return float(self._mass[0])

    def add(self, vectors: Tensor) -> None:
        """Adds v v' for each row v, which it overwrites."""
        copied = vectors.to(self._dtype if len(self._lower) else torch.bfloat16, copy=True)
        for first in range(0, len(self._lower), _STRIP):
            end = first + _STRIP
            self._lower[first:end, :end] += copied[:, first:end].T @ copied[:, :end]
        self._vectors += [] if len(self._lower) else [copied]
        self._diagonal += vectors.square_().sum(0)
        mass = vectors.sum(1).cpu().double()
        self._mass += torch.stack([mass.sum(), mass.square().sum()])
        self.count += len(vectors)

    def add_product(self, inputs: Tensor, gradient: Tensor, sequences: int | None) -> None:
        """Its rows are those of so many whole `sequences`; None for an expert's."""
        squares = gradient.reshape(-1, len(self.rows)).to(torch.float32, copy=True).square_()
        inputs, weights = inputs.reshape(len(squares), -1), squares.sum(1)
        limits = self._limits(weights * inputs.norm(dim=1).float().square() if sequences else weights, sequences)
        self.rows += squares.mul_(limits[:, None]).sum(0)
        self.add(inputs * (weights * limits).sqrt()[:, None])

    def add_lookup(self, tokens: Tensor, gradient: Tensor, sequences: int | None) -> None:
        """Its error is in the row of its token, and meets the gradient where a matrix's meets the input."""
        gradient = gradient.reshape(tokens.numel(), -1).float()
        masses = gradient.square().sum(1)
        limits = self._limits(masses, sequences)
        # On the host, since a GPU adds to the same row in no fixed order.
        self.rows.copy_(self.rows.cpu().index_add_(0, tokens.flatten().cpu(), (masses * limits).cpu()))
        self.add(gradient * limits.sqrt()[:, None])

    def _limits(self, masses: Tensor, sequences: int | None) -> Tensor:
        """A factor for each token's mass, by the sequences so far or, without those, by the tokens."""
        if sequences and len(masses) % sequences:
            return torch.ones_like(masses)
        by_sequence = masses.view(sequences or len(masses), -1).sum(1)
        self._masses = torch.cat([self._masses, by_sequence])
        share, times = (0.5, _MOST_MEDIANS) if sequences else (_TOP_SHARE, 1)
        most = times * self._masses.sort().values[int(share * len(self._masses))]
        return torch.where((by_sequence > most) & (most > 0), most / by_sequence, 1).repeat_interleave(
            len(masses) // len(by_sequence)
        )

    def statistics(self, tokens: int) -> MeasuredMatrix:
        shares, scale = self.rows / self.rows.sum().clamp(min=1e-30), self.weight / (2 * tokens)
        samples = float(self._mass[0] ** 2 / self._mass[1].clamp(min=1e-300))
        return MeasuredMatrix(self._hessian(scale), shares.cpu().numpy(), samples)

    def _hessian(self, scale: float) -> AnyHessian:
        if self._rank is None:
            return (self._lower * scale).cpu().numpy()
        if len(self._lower):
            whole = self._lower.tril().to(self._dtype)
            whole += whole.tril(-1).T
            return strongest(lambda basis: (whole @ basis.to(self._dtype)).float(), self._diagonal, self._rank, scale)
        if self._vectors and self.count <= _RUN:  # An expert gets a few from each batch.
            self._vectors = [torch.cat(self._vectors)]

        def times(basis: Tensor) -> Tensor:
            narrow, total = basis.T.to(self._dtype), basis.new_zeros(basis.shape[::-1])
            for run in self._vectors:
                run = run.to(self._dtype)
                total += (narrow @ run.T) @ run
            return total.T

        return strongest(times, self._diagonal, self._rank, scale)
