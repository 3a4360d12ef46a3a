"""What a seed stands for. Containers depend on every detail, so the generator is SplitMix64 and not NumPy's."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats


def words(seed: int, count: int) -> NDArray[np.uint64]:
    mixed = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ mixed >> 31)


def signs(seed: int, count: int) -> Floats:
    return np.where(words(seed, count) >> 63, np.float32(-1), np.float32(1))


@lru_cache(maxsize=16)
def haar_matrix(seed: int, size: int) -> Floats:
    """The Q of a Gaussian matrix, with the signs that make R's diagonal positive."""
    first, second = ((words(seed, 2 * size * size) >> 12).reshape(-1, 2).T + 0.5) / 2**52
    q, r = np.linalg.qr((np.sqrt(-2 * np.log(first)) * np.cos(2 * np.pi * second)).reshape(size, size))
    return np.asarray(q * np.sign(r.diagonal()), np.float32)
