"""The host's side of cuda/feedback.cu."""

from itertools import count

import numpy as np

from ...formats.hessian import PANEL, Floats
from ...formats.kernels import Blocks
from ...formats.protocol import RowFormat
from ...runtime.sizes import rounded
from ...sources.tensor import Values
from ..protocol import KernelImportance
from . import device
from .device import Lane
from .encoding import as_sent

_RUN = 128
"""Positions. Within a run one thread does all of a row's work, and between runs many do."""


def encode_rows(
    lane: Lane, values: Values, format: RowFormat, weights: KernelImportance, blocks: Blocks | None
) -> Floats:
    """Fills `blocks` if there are any, and gives each row's loss."""
    (rows, columns), (array, facts) = values.shape, as_sent(values)
    data, *sent, lattice = lane.send("inputs", [array, *map(np.asarray, weights[:3]), format.lattice])
    state = lane.reserve("scratch", [4 * values.size] * 3 + [4 * rows * format.block_size, values.size])
    results = lane.reserve("results", [0 if blocks is None else blocks.size, 4 * rows])
    fields = [data, *facts, format.block_size, format.block_bytes, *sent, *state, *results, lattice]
    (table,) = lane.send("table", [np.array(fields, np.uint64)])

    lane.launch("feedback.widen", format, values.size, table)
    lane.launch("feedback.begin", format, values.size // format.block_size, table)
    if weights.panels is None:
        lane.launch("feedback.round_strip", format, rows, table, 0, 0, 0, columns)
    else:
        _feed_back(lane, format, weights, table, state[1], rows)
    if blocks is not None:
        lane.launch("feedback.pack", format, values.size // format.block_size, table)

    packed, losses = lane.fetch("results")
    if blocks is not None:
        blocks[:] = packed.reshape(blocks.shape)
    return losses.view(np.float32).copy()


def _feed_back(lane: Lane, format: RowFormat, weights: KernelImportance, table: int, errors: int, rows: int) -> None:
    """`errors` is the address of [columns, rows]."""
    assert weights.panels is not None
    columns, strip, turns = PANEL * len(weights.panels), weights.panels.shape[1], count()
    run = rounded(min(device.WINDOW // 4 // strip, _RUN) or 1, format.block_size if format.ordered_in else 32)

    def carry(targets: int, panels: Floats, sources: int, length: int) -> int:
        # Two buffers in turn, so that one is copied while the last is worked on.
        (sent,) = lane.send(f"panels {next(turns) % 2}", [panels])
        arguments = targets, PANEL * len(panels), sent, panels.shape[1], sources, length
        lane.launch("feedback.carry", format, rows * len(panels), table, *arguments)
        return sent

    rank = 0 if weights.gains is None else weights.gains.shape[1]
    (sums,) = lane.send("sums", [np.zeros((rank, rows), np.float32)]) if rank else (0,)
    if format.block_size > strip and weights.vectors is not None and weights.gains is not None:
        whole = lane.send("factor", [weights.panels, weights.vectors, weights.gains])
        lane.launch("feedback.round_row", format, rows, table, *whole, strip, rank, sums)
        return
    for start in range(0, columns, strip):
        stop, own = min(start + strip, columns), errors + 4 * rows * start
        if start and weights.gains is not None:
            carry(own, weights.gains[start // PANEL : stop // PANEL], sums, rank)
        for first in range(start, stop, run):
            end = min(first + run, stop)
            sent = carry(errors + 4 * rows * first, weights.panels[first // PANEL : end // PANEL], own, first - start)
            corner = sent + 4 * PANEL * (first - start)
            lane.launch("feedback.round_strip", format, rows, table, corner, strip, first, end)
        if stop < columns and weights.vectors is not None:
            carry(sums, weights.vectors[:, start:stop], own, stop - start)
