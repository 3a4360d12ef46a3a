"""The host's side of cuda/feedback.cu."""

import numpy as np

from ...formats.hessian import Factor, Floats
from ...formats.protocol import RowFormat
from ...sources.tensor import Values
from ..protocol import Blocks
from . import device
from .device import Lane
from .encoding import as_sent

_STRIP = 128
"""Positions. Within a strip one thread does all of a row's work, and between strips many do."""


def encode_rows(lane: Lane, values: Values, format: RowFormat, factor: Factor, blocks: Blocks | None) -> Floats:
    """Fills `blocks` if there are any, and gives each row's loss."""
    (rows, columns), panel = values.shape, factor.panels.shape[2]
    array, facts = as_sent(values)
    data, *guide = lane.send("inputs", [array, factor.order, factor.pivots, factor.pivots_by_column])
    state = lane.reserve("scratch", [4 * values.size] * 3 + [values.size])
    results = lane.reserve("results", [0 if blocks is None else blocks.size, 4 * rows])
    (table,) = lane.send("table", [np.array([data, *facts, *guide, *state, *results], np.uint64)])

    lane.launch("feedback.widen", format, values.size, table)
    lane.launch("feedback.begin", format, values.size // format.block_size, table)
    strip = min(max(device.WINDOW // 4 // columns // 32, 1) * 32, _STRIP)
    for number, first in enumerate(range(0, columns, strip)):
        end = min(first + strip, columns)
        # Two buffers in turn, so that one strip is copied while the last is worked on.
        (panels,) = lane.send(f"strip {number % 2}", [factor.panels[first // panel : end // panel]])
        lane.launch("feedback.carry", format, rows * (end - first) // panel, table, panels, first, end)
        lane.launch("feedback.round_strip", format, rows, table, panels, first, end)
    if blocks is not None:
        lane.launch("feedback.pack", format, values.size // format.block_size, table)

    packed, losses = lane.fetch("results")
    if blocks is not None:
        blocks[:] = packed.reshape(blocks.shape)
    return losses.view(np.float32).copy()
