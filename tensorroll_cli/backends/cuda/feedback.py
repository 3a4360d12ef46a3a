"""The host's side of cuda/feedback.cu."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...formats.hessian import PANEL
from ...formats.protocol import RowFormat
from ...runtime.sizes import rounded
from ...sources.tensor import Values
from ..protocol import KernelImportance
from .device import Device
from .encoding import Results, as_sent, fetch_results
from .lane import BLOCK_THREADS, Lane

_RUN = 128
"""Positions. Within a run a team does all of a row's work, and between runs a matrix product does."""
_TILE = 64
"""kTile in cuda/feedback.cu."""


def team_size(gpu: Device, format: RowFormat, teams: int) -> int:
    """A team repeats much of its work in each member, so it is no larger than it takes to fill the card."""
    wanted = max(min(format.team, gpu.threads // teams, gpu.window // (teams * format.block_size)), 1)
    return 1 << wanted.bit_length() - 1


@dataclass
class _FormatJob:
    """One format's share of the work on a matrix."""

    lane: Lane
    format: RowFormat
    weights: KernelImportance
    rows: int
    columns: int
    team: int = 1

    @property
    def teams(self) -> int:
        """One for each row or, if no errors are fed back, for each group."""
        return self.rows * (self.columns // self.format.block_size if self.weights.panels is None else 1)

    @property
    def rank(self) -> int:
        return 0 if self.weights.gains is None else self.weights.gains.shape[1]

    @property
    def inputs(self) -> list[Values]:
        """The importance, the order, the pivots and the lattice; then sums of errors, of which there are none yet."""
        whole_row = self.weights.panels is not None and self.format.block_size > self.weights.panels.shape[1]
        sums = np.zeros((self.rank, self.rows * (self.team if whole_row else 1)), np.float32)
        return [*map(np.asarray, self.weights[:3]), self.format.lattice, sums]

    @property
    def state_bytes(self) -> list[int]:
        """Of the errors, the codes, the spare errors and the scales."""
        size = self.rows * self.columns
        return [4 * size, 4 * size, 4 * self.format.block_size * self.teams * self.team, size]

    def launch(self, kernel: str, threads: int, *arguments: int, height: int = 1) -> None:
        self.lane.launch(f"feedback.{kernel}", self.format, threads, *arguments, height=height)

    def encode(self, table: int, errors: int, sums: int, factor: list[int], with_blocks: bool) -> None:
        blocks = self.rows * self.columns // self.format.block_size
        self.launch("begin", blocks, table)
        if self.weights.panels is None:
            self.launch("round_groups", self.teams * self.team, table)
            self.launch("sum_losses", self.rows, table)
        elif self.format.block_size > self.weights.panels.shape[1]:
            strip = self.weights.panels.shape[1]
            self.launch("round_row", self.rows * self.team, table, *factor, strip, self.rank, sums)
        else:
            self._feed_back(table, errors, sums, factor, self.weights.panels.shape[1])
        if with_blocks:
            self.launch("pack", blocks, table)

    def _feed_back(self, table: int, errors: int, sums: int, factor: list[int], strip: int) -> None:
        """`errors` is the address of [columns, rows]; `factor` has those of the panels, the vectors and the gains."""
        rows = self.rows
        columns = self.columns
        rank = self.rank
        panels = factor[0]
        run = rounded(_RUN, self.format.block_size if self.format.ordered_in else 32)

        def carry(targets: int, width: int, weights: int, length: int, sources: int, count: int) -> None:
            arguments = targets, width, rows, weights, length, sources, count
            self.launch("carry", -(-rows // _TILE) * BLOCK_THREADS, *arguments, height=-(-width // _TILE))

        def row(position: int) -> int:
            return errors + 4 * rows * position

        for start in range(0, columns, strip):
            stop = min(start + strip, columns)
            if start:
                carry(row(start), stop - start, factor[2] + 4 * start * rank, rank, sums, rank)
            for first in range(start, stop, run):
                end = min(first + run, stop)
                panel = panels + 4 * PANEL * (first - start)
                self.launch("round_run", rows * self.team, table, panel + 4 * first * strip, strip, first, end)
                if end < stop:
                    carry(row(end), stop - end, panel + 4 * end * strip, strip, row(first), end - first)
            if stop < columns:
                carry(sums, rank, factor[1] + 4 * PANEL * start, columns, row(start), stop - start)


def encode_rows(
    gpu: Device, lane: Lane, values: Values, asked: list[tuple[RowFormat, KernelImportance]], with_blocks: bool
) -> Results:
    """In each of these formats, side by side, from one copy of the values and of the factor."""
    rows, columns = values.shape
    array, facts = as_sent(values)
    jobs = [_FormatJob(lane, format, weights, rows, columns) for format, weights in asked]
    for job in jobs:
        job.team = team_size(gpu, job.format, job.teams * len(jobs))
    factor: list[int] = []
    if factored := [weights for _, weights in asked if weights.panels is not None]:
        parts = factored[0].panels, factored[0].vectors, factored[0].gains
        factor = lane.keep([part for part in parts if part is not None])
    data, *inputs = lane.send("inputs", [array, *(part for job in jobs for part in job.inputs)])
    widened, *states = lane.reserve("scratch", [4 * values.size, *(size for job in jobs for size in job.state_bytes)])
    sizes = [size for job in jobs for size in (job.format.bytes_of(values.shape) if with_blocks else 0, 4 * rows)]
    results = lane.reserve("results", sizes)

    def by_job(addresses: list[int]) -> list[list[int]]:
        each = len(addresses) // len(jobs)
        return [addresses[first : first + each] for first in range(0, len(addresses), each)]

    fields, buffers = [], []
    for job, sent, state, result in zip(jobs, by_job(inputs), by_job(states), by_job(results), strict=True):
        importance, order, pivots, lattice, sums = sent
        shape = job.format.block_size, job.format.block_bytes, job.team
        fields.append([data, *facts, *shape, importance, order, pivots, widened, *state, *result, lattice])
        buffers.append((state[0], sums))
    tables = lane.send("table", list(np.array(fields, np.uint64)))
    jobs[0].launch("widen", values.size // PANEL, tables[0])
    lane.side_by_side(
        [
            partial(job.encode, table, errors, sums, factor, with_blocks)
            for job, table, (errors, sums) in zip(jobs, tables, buffers, strict=True)
        ]
    )
    return fetch_results(lane)
