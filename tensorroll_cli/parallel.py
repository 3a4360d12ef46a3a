"""Running independent jobs on threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from threading import Event
from typing import TypeVar

from .observer import stage

Job = TypeVar("Job")
Result = TypeVar("Result")


_dropped: ContextVar[Event] = ContextVar("dropped")


def check_wanted() -> None:
    """For a job that may take long: ends it once another has failed, or the user has interrupted."""
    if (dropped := _dropped.get(None)) and dropped.is_set():
        raise CancelledError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_jobs(
    label: str, work: Callable[[Job], Result], jobs: Sequence[Job], size: Callable[[Job], int], threads: int | None
) -> list[Result]:
    """Results in the order of the jobs. After a failure or an interrupt, jobs not yet started are dropped."""
    with stage(label, sum(map(size, jobs))) as advance:

        def counted(job: Job) -> Result:
            _dropped.set(dropped)
            result = work(job)
            advance(size(job))
            return result

        pool, dropped = ThreadPoolExecutor(threads or usable_cores()), Event()
        try:
            futures = [pool.submit(copy_context().run, counted, job) for job in jobs]
            return [future.result() for future in futures]
        finally:
            dropped.set()
            pool.shutdown(cancel_futures=True)
