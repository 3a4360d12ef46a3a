"""A Hessian's strongest directions, found from a few products with it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats.low_rank import LowRank

_PASSES, _SPARE = 3, 64
_SHIFT = 0.1
"""Added to every eigenvalue, whose mean is 1, so that the rounding of BF16 products makes none negative."""


def strongest(times: Callable[[Tensor], Tensor], diagonal: Tensor, rank: int, scale: float) -> LowRank:
    """Of `scale` H, where `times` multiplies by H.

    H is scaled to a unit diagonal. Subspace iteration finds its top eigenvectors, and Nystrom's formula gets one more
    step out of the last product. They keep what they have above the mean of the other eigenvalues.
    """
    columns, live = len(diagonal), int(diagonal.count_nonzero())
    vectors = diagonal.new_zeros(columns, rank)
    if live and diagonal.isfinite().all():
        inverse = torch.where(diagonal > 0, diagonal.rsqrt(), 0)[:, None]
        chance = torch.Generator().manual_seed(0)
        image = torch.randn(columns, min(rank + _SPARE, columns), generator=chance).to(diagonal.device)
        for at in range(_PASSES):
            basis = _orthonormal(image) if at else image
            image = (times(basis * inverse) * inverse).add_(basis, alpha=_SHIFT)
        values, turn = _eigen(basis.T @ image)
        root = image @ (turn * torch.where(values > _SHIFT / 4, values.rsqrt(), 0))
        del basis, image
        values, turn = (part[..., -rank:] for part in _eigen(root.T @ root))
        rest = max(live - float((values - _SHIFT).clamp(min=0).sum()), 0) / max(live - rank, 1)
        kept = ((values - _SHIFT - rest) / values.clamp(min=_SHIFT)).clamp(min=0).sqrt()
        vectors = (root @ (turn * kept)).mul_((diagonal * scale).sqrt()[:, None])
    return LowRank((diagonal * scale).cpu().numpy(), vectors.cpu().numpy())


def _orthonormal(vectors: Tensor) -> Tensor:
    """Nearly so. Small problems go to the processor, as not every GPU has double precision."""
    gram = (vectors.T @ vectors).cpu().double()
    gram.diagonal().mul_(1 + 1e-7 * len(gram))
    upper = torch.linalg.cholesky(gram, upper=True)
    inverse = torch.linalg.solve_triangular(upper, torch.eye(len(gram), dtype=gram.dtype), upper=True)
    return vectors @ inverse.to(vectors)  # type: ignore[no-any-return]


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """In rising order."""
    values, vectors = torch.linalg.eigh((matrix + matrix.T).cpu() / 2)
    return values.to(matrix), vectors.to(matrix)
