"""The most memory that a matrix's statistics take while they are in use, in bytes."""

from ..formats.hessian import STRIP


def factor_bytes(columns: int, rank: int | None) -> int:
    """A whole Hessian, its Cholesky factor in two layouts, and a strip of them in double precision; or, in low rank,
    the panels and several copies of the vectors."""
    if rank:
        return 4 * columns * (STRIP + 7 * rank) + 64 * rank**2
    return 12 * columns**2 + 32 * columns * min(columns, 512)


def metric_bytes(columns: int) -> int:
    """The roll container rotates the Hessian along with the weights, in several ways."""
    return 48 * columns**2
