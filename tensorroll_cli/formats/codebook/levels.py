"""Each code's table of levels, in ascending order."""

import math
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from ...sources.safetensors.fp8 import e4m3_values
from ..arrays import Floats

_SAMPLE, _ROUNDS = 1 << 15, 24


def integer_levels(count: int) -> Floats:
    return np.arange(-count // 2, count // 2, dtype=np.float32)


@cache
def e4m3() -> tuple[Floats, NDArray[np.uint8]]:
    """The value of each byte, with zero for its two NaNs; and the bytes of the distinct values, in ascending order."""
    return np.copysign(np.nan_to_num(e4m3_values()), e4m3_values()), np.r_[254:128:-1, :127].astype(np.uint8)


@cache
def trellis_levels(count: int) -> Floats:
    """For a unit Gaussian: its quantiles, stretched most at the ends, by constants fitted to random numbers."""
    bits = math.log2(count)
    margin = 0.2 + 0.22 * bits
    stretch = 0.09 - 0.004 * bits
    quantiles = [NormalDist().inv_cdf((i + margin) / (count - 1 + 2 * margin)) for i in range(count)]
    return np.array([1.4 * z * (1 + stretch * z * z) for z in quantiles], "f2").astype(np.float32)


def fitted_levels(scaled: Floats, weights: Floats, count: int) -> Floats:
    """Lloyd's algorithm on a sample; or the values themselves, if there are few enough."""
    stride = max(scaled.size // _SAMPLE, 1) | 1
    sample = scaled.flat[::stride]
    weight = weights.flat[::stride].astype(np.float64)
    if len(np.unique(sample)) <= count:
        distinct = np.unique(scaled)
        if len(distinct) <= count:
            return np.pad(distinct, (0, count - len(distinct)), "edge")
    order = np.argsort(sample, kind="stable")
    sample = sample[order].astype(np.float64)
    weight = weight[order]
    mass, moment = (np.concatenate([[0], np.cumsum(terms)]) for terms in (weight, weight * sample))
    # Halfway between equal shares and equal steps is near the density of the best levels.
    places = (np.arange(count) + 0.5) / count
    levels = (sample[(places * len(sample)).astype(int)] + sample[0] + places * (sample[-1] - sample[0])) / 2
    for _ in range(_ROUNDS):
        edges = np.r_[0, np.searchsorted(sample, (levels[1:] + levels[:-1]) / 2), len(sample)]
        cell_mass = np.diff(mass[edges])
        np.divide(np.diff(moment[edges]), cell_mass, out=levels, where=cell_mass > 1e-9 * mass[-1])
    return np.sort(levels).astype(np.float32)


def gaussian_error(count: int) -> float:
    """About the squared error of a trellis with so many levels, on unit Gaussians."""
    return 1 / (0.388 * count + 0.38) ** 2
