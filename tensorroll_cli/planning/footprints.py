"""The most memory that the costly steps take, in bytes. tests/runtime/test_memory.py holds them to it."""

from ..formats.hessian import STRIP

MEASURING_BYTES, ENCODING_BYTES, DECODING_BYTES, SAMPLING_BYTES = 36, 18, 14, 24
"""For each weight of a leaf of the roll container. Sampling, with shots, comes on top."""
FEEDBACK_BYTES = 13 * 64
"""For each column: the values, errors, codes and scales of kRowsTogether rows, in cpu/kernels.cpp."""
_OP_BYTES, _CHUNK_BYTES = 5000, 2500


def factor_bytes(columns: int, rank: int | None) -> int:
    """A whole Hessian, its Cholesky factor in two layouts, and a strip of them in double precision; or, in low rank,
    the panels and several copies of the vectors."""
    if rank:
        return 4 * columns * (STRIP + 7 * rank) + 64 * rank**2
    return 12 * columns**2 + 32 * columns * min(columns, 512)


def metric_bytes(columns: int) -> int:
    """The roll container rotates the Hessian along with the weights, in several ways."""
    return 48 * columns**2


def bookkeeping_bytes(ops: int, chunks: int) -> int:
    """The plan, the IR, the journal and the record."""
    return _OP_BYTES * ops + _CHUNK_BYTES * chunks
