"""The most memory that the costly steps take, in bytes. tests/runtime/test_memory.py holds them to it."""

MEASURING_BYTES, ENCODING_BYTES, DECODING_BYTES, SAMPLING_BYTES = 36, 18, 14, 24
"""For each weight of a leaf of the roll container. Sampling, with shots, comes on top."""
FEEDBACK_BYTES = 13 * 64
"""For each column: the values, errors, codes and scales of kRowsTogether rows, in cpu/kernels.cpp."""
_OP_BYTES, _CHUNK_BYTES = 5000, 2500


def bookkeeping_bytes(ops: int, chunks: int) -> int:
    """The plan, the IR, the journal and the record."""
    return _OP_BYTES * ops + _CHUNK_BYTES * chunks
