"""The host's side of cuda/encode.cu. Matrices that wait for a lane at the same time share a launch."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from ...formats.arrays import Floats
from ...formats.kernels import Blocks
from ...formats.protocol import RowFormat
from ...sources.tensor import Values, dtype_of
from .device import Device
from .lane import Lane

_PARTIALS = 32
"""kPartials in kernels/floats.h."""
_MOST_JOBS = 256

Results = list[tuple[Blocks, Floats]]
"""For each format: the blocks, flattened, if they are wanted; and each row's loss."""
Formats = tuple[RowFormat, ...]


def as_sent(values: Values) -> tuple[Values, list[int]]:
    """The values in the order that is cheapest to copy, and the fields of their Matrix after `data`."""
    rows, columns = values.shape
    facts = [("F32", "F16", "BF16").index(dtype_of(values)), rows, columns]
    if rows > 1 and abs(values.strides[0]) < abs(values.strides[1]):
        return values.T, [*facts, 1, rows]
    return values, [*facts, columns, 1]


def parts_of_row(columns: int, format: RowFormat) -> int:
    return columns // format.block_size if format.block_size > 1 else _PARTIALS


@dataclass(eq=False)
class Job:
    values: Values
    importance: Floats | None
    with_blocks: bool
    results: Future[Results] = field(default_factory=Future)


def place_jobs(lane: Lane, jobs: Sequence[Job], formats: Formats) -> list[int]:
    """Sends them to the device, and gives the address of their table for each format."""
    arrays, facts = zip(*(as_sent(job.values) for job in jobs), strict=True)
    importances = [np.empty(0, np.float32) if job.importance is None else job.importance for job in jobs]
    inputs = lane.send("inputs", [*arrays, *importances, *(format.lattice for format in formats)])
    most = [max(parts_of_row(job.values.shape[1], format) for format in formats) for job in jobs]
    parts = lane.reserve("scratch", [4 * len(job.values) * count for job, count in zip(jobs, most, strict=True)])
    sizes = [
        (format.bytes_of(job.values.shape) * job.with_blocks, 4 * len(job.values)) for format in formats for job in jobs
    ]
    results = np.reshape(lane.reserve("results", np.ravel(sizes).tolist()), (len(formats), len(jobs), 2)).tolist()
    tables = [
        [
            [
                inputs[i],
                *facts[i],
                0 if job.importance is None else inputs[len(jobs) + i],
                blocks * job.with_blocks,
                parts[i],
                losses,
                lattice,
            ]
            for i, (job, (blocks, losses)) in enumerate(zip(jobs, of_format, strict=True))
        ]
        for of_format, lattice in zip(results, inputs[2 * len(jobs) :], strict=True)
    ]
    return lane.send("table", list(np.array(tables, np.uint64)))


def launch_jobs(lane: Lane, jobs: Sequence[Job], format: RowFormat, table: int) -> None:
    threads = max(len(job.values) * parts_of_row(job.values.shape[1], format) for job in jobs)
    lane.launch("encode.encode", format, threads, table, height=len(jobs))
    lane.launch("encode.sum_losses", format, max(len(job.values) for job in jobs), table, height=len(jobs))


def fetch_results(lane: Lane) -> Results:
    """The results were reserved in pairs: the blocks, then the losses."""
    arrays = lane.fetch("results")
    return [(blocks, losses.view(np.float32)) for blocks, losses in zip(arrays[::2], arrays[1::2], strict=True)]


class Encoder:
    def __init__(self, gpu: Device) -> None:
        self._gpu, self._lock = gpu, Lock()
        self._waiting: dict[Formats, list[Job]] = defaultdict(list)

    def run(self, job: Job, formats: Formats) -> Results:
        """The job is at most a window."""
        with self._lock:
            self._waiting[formats].append(job)
        taken: list[Job] = []
        try:
            with self._gpu.lane() as lane:
                if taken := self._take(job, formats):
                    for format, table in zip(formats, place_jobs(lane, taken, formats), strict=True):
                        launch_jobs(lane, taken, format, table)
                    results = fetch_results(lane)
                    for number, shared in enumerate(taken):
                        shared.results.set_result(results[number :: len(taken)])
        except BaseException as error:
            for shared in taken or self._take(job, formats):
                if not shared.results.done():
                    shared.results.set_exception(error)
            raise
        return job.results.result()

    def _take(self, own_job: Job, formats: Formats) -> list[Job]:
        """Its own job and whichever others fit beside it; nothing if another thread has taken that job."""
        with self._lock:
            waiting = self._waiting[formats]
            if own_job not in waiting:
                return []
            taken = [own_job]
            room = self._gpu.window - own_job.values.size
            for job in waiting:
                if job is not own_job and job.values.size <= room and len(taken) < _MOST_JOBS:
                    taken.append(job)
                    room -= job.values.size
            self._waiting[formats] = [job for job in waiting if job not in taken]
            return taken
