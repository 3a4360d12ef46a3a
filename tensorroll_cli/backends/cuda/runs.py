"""The host's side of cuda/runs.cu."""

from collections.abc import Callable

import numpy as np

from ...formats.arrays import Floats
from ...formats.kernels import RUN, STRIP, Blocks, RunCode
from ...sources.scan import windows
from ...sources.tensor import Values
from .device import Device
from .lane import Lane


def sent_code(lane: Lane, levels: Floats, format: RunCode | None) -> list[int]:
    """The address of a Code."""
    (table,) = lane.send("levels", [levels])
    facts = (format.run_bytes, format.trellis) if format else (0, 0)
    return lane.send("code", [np.array([table, len(levels), *facts], np.uint64)])


def by_rows(gpu: Device, kernel: str, rows: Values, results: Values, settings: Callable[[Lane], list[int]]) -> None:
    """A thread for each row."""
    with gpu.lane() as lane:
        arguments = settings(lane)
        for window in windows(len(rows), max(gpu.window // max(rows.shape[1], results.shape[1]), 1)):
            band = slice(window.start, window.stop)
            (source,) = lane.send("inputs", [rows[band]])
            (target,) = lane.reserve("results", [results[band].nbytes])
            lane.launch(kernel, None, len(window), source, len(window), *arguments, target)
            results[band] = lane.fetch("results")[0].view(results.dtype).reshape(len(window), -1)


def feed_back(gpu: Device, columns: Floats, scales: Floats, panels: Floats, levels: Floats, format: RunCode) -> Blocks:
    count, length = columns.shape
    with gpu.lane() as lane:
        values, spread, errors = lane.send("inputs", [columns, scales, columns])
        (table,) = lane.send(
            "table", [np.array([values, spread, *lane.keep([panels]), errors, count, length], np.uint64)]
        )
        (code,) = sent_code(lane, levels, format)
        (stored,) = lane.reserve("results", [columns.size // RUN * format.run_bytes])
        for at in range(0, count, STRIP):
            lane.launch("runs.round_strip", None, STRIP * length // RUN, table, code, at, stored)
            if later := (count - at) // STRIP - 1:
                lane.launch("runs.carry_strip", None, later * length, table, at)
        return lane.fetch("results")[0].reshape(-1, format.run_bytes)
