"""The host's side of cuda/scaled.cu."""

import numpy as np

from ...formats.group import GroupFormat
from ...formats.hessian import Importance
from ...formats.kernels import Encoded
from ...sources.scan import windows
from ...sources.tensor import Values
from ..protocol import group_importance
from . import device
from .device import Lane
from .encoding import as_sent


def encode_rows(lane: Lane, values: Values, format: GroupFormat, importance: Importance) -> Encoded:
    """The whole factor is on the device, since a group may be the whole row."""
    (rows, columns), row_bytes = values.shape, format.bytes_of(values.shape[1:])
    blocks, losses = np.empty((rows, row_bytes), np.uint8), np.empty(rows)
    order, pivots, panels, scale = group_importance(importance, columns)
    sent = [*lane.send("factor", [order, pivots, *([] if panels is None else [panels])]), 0][:3]
    settings = format.levels, format.block_size, format.scale_dtype == "F16", row_bytes
    for window in windows(rows, max(device.WINDOW // columns, 1)):
        array, facts = as_sent(values[band := slice(window.start, window.stop)])
        (data,) = lane.send("inputs", [array])
        state = lane.reserve("scratch", [4 * array.size] * 4)
        results = lane.reserve("results", [blocks[band].size, 4 * len(window)])
        (table,) = lane.send("table", [np.array([data, *facts, *sent, *state, *results, *settings], np.uint64)])
        lane.launch("scaled.encode", None, len(window), table)
        packed, found = lane.fetch("results")
        blocks[band], losses[band] = packed.reshape(len(window), -1), found.view(np.float32)
    return Encoded(blocks, losses * scale)
