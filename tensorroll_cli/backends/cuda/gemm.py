"""The host's side of cuda/gemm.cu and cuda/dense.cu."""

import numpy as np

from ...formats.arrays import Floats
from ...formats.protocol import RowFormat
from ...sources.tensor import Values
from .device import Device
from .lane import Lane
from .sources import GEMM_TILE

_TEAM, _TEAM_ROWS = 16, 2
"""kTeam and kRows in cuda/gemm.cu."""
_MOST_HEIGHT = 65535


def interleaved(activations: Floats) -> Floats:
    """In the order in which a team's threads read them."""
    return activations.reshape(len(activations), -1, _TEAM, GEMM_TILE // _TEAM // 4, 4).swapaxes(2, 3)


def launch_product(
    lane: Lane, format: RowFormat | None, x: int, weights: int, out: int, m: int, n: int, k: int
) -> None:
    if format is None:
        lane.launch("dense.multiply_dense", None, n, x, weights, out, m, n, k, height=-(-m // 4))
    else:
        kernel, batch = ("gemm.multiply_one", 1) if m == 1 else ("gemm.multiply_four", 4)
        lane.launch(kernel, format, -(-n // _TEAM_ROWS) * _TEAM, x, weights, out, m, n, k, height=-(-m // batch))


def _steps(total: int, each: int) -> list[slice]:
    return [slice(first, min(first + each, total)) for first in range(0, total, each)]


def multiply(gpu: Device, activations: Floats, weights: Values, format: RowFormat | None) -> Floats:
    """`weights` is n rows: of blocks, or without a format of k floats."""
    (m, k), n = activations.shape, len(weights)
    k_step = max(min(k, gpu.window // 16 // GEMM_TILE * GEMM_TILE), GEMM_TILE)
    n_step = max(min(n, gpu.window // k_step), 1)
    m_step = min(gpu.window // max(k_step, n_step), _MOST_HEIGHT)
    product = np.zeros((m, n), np.float32)
    with gpu.lane() as lane:
        for shared in _steps(k, k_step):
            stored = slice(format.bytes_of((shared.start,)), format.bytes_of((shared.stop,))) if format else shared
            for columns in _steps(n, n_step):
                part = weights[columns, stored]
                (sent,) = lane.send("weights", [part if format else part.T])
                for rows in _steps(m, m_step):
                    window = activations[rows, shared]
                    total = product[rows, columns]
                    (x,) = lane.send("inputs", [interleaved(window) if format else window])
                    (out,) = lane.reserve("results", [total.nbytes])
                    launch_product(lane, format, x, sent, out, len(total), total.shape[1], window.shape[1])
                    total += lane.fetch("results")[0].view(np.float32).reshape(total.shape)
    return product
