"""The host's side of cuda/encode.cu. Matrices that wait for a lane at the same time share a launch."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from ...formats.hessian import Floats
from ...formats.kernels import Blocks
from ...formats.protocol import RowFormat
from ...sources.tensor import Values, dtype_of
from . import device
from .device import Device, Lane

_PARTIALS = 32
"""kPartials in kernels/floats.h."""
_MOST_JOBS = 256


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
    blocks: Blocks | None
    """To fill, unless only the losses are wanted."""
    losses: Future[Floats] = field(default_factory=Future)


def place_jobs(lane: Lane, jobs: Sequence[Job], format: RowFormat) -> int:
    """Sends them to the device, and gives the address of their table."""
    arrays, facts = zip(*(as_sent(job.values) for job in jobs), strict=True)
    unweighted = np.empty(0, np.float32)
    importances = [unweighted if job.importance is None else job.importance for job in jobs]
    inputs = lane.send("inputs", [*arrays, *importances, format.lattice])
    parts = lane.reserve("scratch", [4 * len(j.values) * parts_of_row(j.values.shape[1], format) for j in jobs])
    sizes = [size for job in jobs for size in (0 if job.blocks is None else job.blocks.size, 4 * len(job.values))]
    results = lane.reserve("results", sizes)
    table = [
        [
            inputs[i],
            *facts[i],
            0 if job.importance is None else inputs[len(jobs) + i],
            0 if job.blocks is None else results[2 * i],
            parts[i],
            results[2 * i + 1],
            inputs[-1],
        ]
        for i, job in enumerate(jobs)
    ]
    return lane.send("table", [np.array(table, np.uint64)])[0]


def launch_jobs(lane: Lane, jobs: Sequence[Job], format: RowFormat, table: int) -> None:
    threads = max(len(job.values) * parts_of_row(job.values.shape[1], format) for job in jobs)
    lane.launch("encode.encode", format, threads, table, height=len(jobs))
    lane.launch("encode.sum_losses", format, max(len(job.values) for job in jobs), table, height=len(jobs))


class Encoder:
    def __init__(self, gpu: Device) -> None:
        self._gpu, self._lock = gpu, Lock()
        self._waiting: dict[RowFormat, list[Job]] = defaultdict(list)

    def run(self, job: Job, format: RowFormat) -> Floats:
        """Each row's loss. The job is at most a window."""
        with self._lock:
            self._waiting[format].append(job)
        taken: list[Job] = []
        try:
            with self._gpu.lane() as lane:
                if taken := self._take(job, format):
                    launch_jobs(lane, taken, format, place_jobs(lane, taken, format))
                    results = lane.fetch("results")
                    for one, blocks, losses in zip(taken, results[::2], results[1::2], strict=True):
                        if one.blocks is not None:
                            one.blocks[:] = blocks.reshape(one.blocks.shape)
                        one.losses.set_result(losses.view(np.float32).copy())
        except BaseException as error:
            for one in taken or self._take(job, format):
                if not one.losses.done():
                    one.losses.set_exception(error)
            raise
        return job.losses.result()

    def _take(self, own: Job, format: RowFormat) -> list[Job]:
        """Its own job and whichever others fit beside it; nothing if another thread has taken that job."""
        with self._lock:
            waiting = self._waiting[format]
            if own not in waiting:
                return []
            taken, room = [own], device.WINDOW - own.values.size
            for job in waiting:
                if job is not own and job.values.size <= room and len(taken) < _MOST_JOBS:
                    taken.append(job)
                    room -= job.values.size
            self._waiting[format] = [job for job in waiting if job not in taken]
            return taken
