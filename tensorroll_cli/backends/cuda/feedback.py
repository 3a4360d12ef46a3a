"""The host's side of cuda/feedback.cu."""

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

_STRIP = 128
"""Positions. Within a strip one thread does all of a row's work, and between strips many do."""


def encode_rows(
    lane: Lane, values: Values, format: RowFormat, weights: KernelImportance, blocks: Blocks | None
) -> Floats:
    """Fills `blocks` if there are any, and gives each row's loss."""
    (rows, columns), (array, facts) = values.shape, as_sent(values)
    data, *sent = lane.send("inputs", [array, *map(np.asarray, weights[:3])])
    state = lane.reserve("scratch", [4 * values.size] * 3 + [4 * rows * format.block_size, values.size])
    results = lane.reserve("results", [0 if blocks is None else blocks.size, 4 * rows])
    fields = [data, *facts, format.block_size, format.block_bytes, *sent, *state, *results]
    (table,) = lane.send("table", [np.array(fields, np.uint64)])

    lane.launch("feedback.widen", format, values.size, table)
    lane.launch("feedback.begin", format, values.size // format.block_size, table)
    if weights.panels is None:
        lane.launch("feedback.round_strip", format, rows, table, 0, 0, columns)
    else:
        strip = rounded(min(device.WINDOW // 4 // columns, _STRIP) or 1, format.ordered_in or 32)
        for number, first in enumerate(range(0, columns, strip)):
            end = min(first + strip, columns)
            # Two buffers in turn, so that one strip is copied while the last is worked on.
            (panels,) = lane.send(f"strip {number % 2}", [weights.panels[first // PANEL : end // PANEL]])
            lane.launch("feedback.carry", format, rows * (end - first) // PANEL, table, panels, first, end)
            lane.launch("feedback.round_strip", format, rows, table, panels, first, end)
    if blocks is not None:
        lane.launch("feedback.pack", format, values.size // format.block_size, table)

    packed, losses = lane.fetch("results")
    if blocks is not None:
        blocks[:] = packed.reshape(blocks.shape)
    return losses.view(np.float32).copy()
