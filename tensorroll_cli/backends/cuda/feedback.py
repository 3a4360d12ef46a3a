"""The host's side of cuda/feedback.cu."""

import numpy as np

from ...formats.hessian import PANEL, Floats
from ...formats.protocol import RowFormat
from ...runtime.sizes import rounded
from ...sources.tensor import Values
from ..protocol import KernelImportance
from .device import Device
from .encoding import Results, as_sent
from .lane import BLOCK_THREADS, Lane

_RUN = 128
"""Positions. Within a run a team does all of a row's work, and between runs a matrix product does."""
_TILE = 64
"""kTile in cuda/feedback.cu."""


def team_size(gpu: Device, format: RowFormat, teams: int) -> int:
    """A team repeats much of its work in each member, so it is no larger than it takes to fill the card."""
    wanted = max(min(format.team, gpu.threads // teams, gpu.window // (teams * format.block_size)), 1)
    return 1 << wanted.bit_length() - 1


def encode_rows(
    gpu: Device, lane: Lane, values: Values, ways: list[tuple[RowFormat, KernelImportance]], with_blocks: bool
) -> Results:
    """In each of these formats, from one copy of the values."""
    (rows, columns), (array, facts) = values.shape, as_sent(values)
    tables = [np.asarray(one) for format, weights in ways for one in (*weights[:3], format.lattice)]
    data, *sent = lane.send("inputs", [array, *tables])
    counts = [rows if weights.panels is not None else values.size // format.block_size for format, weights in ways]
    teams = [team_size(gpu, format, count) for (format, _), count in zip(ways, counts, strict=True)]
    spare = max(
        4 * format.block_size * count * team for (format, _), count, team in zip(ways, counts, teams, strict=True)
    )
    state = lane.reserve("scratch", [4 * values.size] * 3 + [spare, values.size])
    results = lane.reserve(
        "results", [size for format, _ in ways for size in (format.bytes_of(values.shape) * with_blocks, 4 * rows)]
    )
    fields = [
        [
            data,
            *facts,
            format.block_size,
            format.block_bytes,
            team,
            *sent[4 * i : 4 * i + 3],
            *state,
            *results[2 * i : 2 * i + 2],
            sent[4 * i + 3],
        ]
        for i, ((format, _), team) in enumerate(zip(ways, teams, strict=True))
    ]
    tables_sent = lane.send("table", list(np.array(fields, np.uint64)))
    for (format, weights), table, count, team in zip(ways, tables_sent, counts, teams, strict=True):
        if table == tables_sent[0]:
            lane.launch("feedback.widen", format, values.size // PANEL, table)
        lane.launch("feedback.begin", format, values.size // format.block_size, table)
        if weights.panels is None:
            lane.launch("feedback.round_groups", format, count * team, table)
            lane.launch("feedback.sum_losses", format, rows, table)
        else:
            _feed_back(lane, format, weights, table, state[1], (rows, columns), team)
        if with_blocks:
            lane.launch("feedback.pack", format, values.size // format.block_size, table)
    found = lane.fetch("results")
    return [(blocks, losses.view(np.float32)) for blocks, losses in zip(found[::2], found[1::2], strict=True)]


def _feed_back(
    lane: Lane, format: RowFormat, weights: KernelImportance, table: int, errors: int, shape: tuple[int, int], team: int
) -> None:
    """`errors` is the address of [columns, rows]."""
    assert weights.panels is not None
    (rows, columns), strip = shape, weights.panels.shape[1]
    arrays: list[Floats] = [one for one in (weights.panels, weights.vectors, weights.gains) if one is not None]
    (panels, *between), rank = lane.keep(arrays), arrays[-1].shape[1] if arrays[1:] else 0
    if format.block_size > strip and between:
        (sums,) = lane.reserve("sums", [4 * rank * rows * team])
        lane.launch("feedback.round_row", format, rows * team, table, panels, *between, strip, rank, sums)
        return

    def carry(targets: int, width: int, factor: int, length: int, sources: int, count: int) -> None:
        threads, height = -(-rows // _TILE) * BLOCK_THREADS, -(-width // _TILE)
        lane.launch(
            "feedback.carry", format, threads, targets, width, rows, factor, length, sources, count, height=height
        )

    def row(position: int) -> int:
        return errors + 4 * rows * position

    run = rounded(_RUN, format.block_size if format.ordered_in else 32)
    (sums,) = lane.send("sums", [np.zeros((rank, rows), np.float32)]) if rank else (0,)
    for start in range(0, columns, strip):
        stop = min(start + strip, columns)
        if start:
            carry(row(start), stop - start, between[1] + 4 * start * rank, rank, sums, rank)
        for first in range(start, stop, run):
            end, down = min(first + run, stop), 4 * PANEL * (first - start)
            lane.launch(
                "feedback.round_run", format, rows * team, table, panels + 4 * first * strip + down, strip, first, end
            )
            if end < stop:
                carry(row(end), stop - end, panels + 4 * end * strip + down, strip, row(first), end - first)
        if stop < columns:
            carry(sums, rank, between[0] + 4 * PANEL * start, columns, row(start), stop - start)
