"""Running independent jobs on threads, as many at once as the memory cap allows."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextvars import ContextVar, copy_context
from threading import Event, Lock, Thread
from time import monotonic
from typing import TypeVar

from .memory import Footprint, Gate, Memory
from .observer import stage

Job = TypeVar("Job")
Result = TypeVar("Result")
_dropped: ContextVar[Event] = ContextVar("dropped")
_GRACE_SECONDS = 0.5
_LIGHT = Footprint(2 << 20)


def check_wanted() -> None:
    """For a job that may take long: ends it once another has failed, or the user has interrupted."""
    dropped = _dropped.get(None)
    if dropped and dropped.is_set():
        raise CancelledError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def light(job: object) -> Footprint:
    return _LIGHT


def largest(footprints: Sequence[Footprint]) -> Footprint:
    return max(footprints, key=lambda footprint: footprint.bytes, default=_LIGHT)


def run_jobs(
    threads: int,
    memory: Memory,
    label: str,
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    size: Callable[[Job], int],
    footprint: Callable[[Job], Footprint] = light,
    later: int = 0,
) -> list[Result]:
    """Results in the order of the jobs, which take `later` bytes in all.

    After a failure, jobs not yet started are dropped. An interrupt does not wait for a job that is slow to notice it.
    """
    footprints = list(map(footprint, jobs))
    count = min(threads, len(jobs))
    gate = Gate(memory.room(largest(footprints), count, later))
    waiting = iter(range(len(jobs)))
    turn = Lock()
    dropped = Event()
    results: dict[int, Result] = {}
    failures: dict[int, BaseException] = {}

    def serve(ended: Event) -> None:
        _dropped.set(dropped)
        while True:
            with turn:
                index = next(waiting, None)
                if dropped.is_set() or index is None:
                    return ended.set()
                gate.enter(footprints[index])
            try:
                check_wanted()
                results[index] = work(jobs[index])
                advance(size(jobs[index]))
            except BaseException as error:
                if not (isinstance(error, CancelledError) and dropped.is_set()):
                    failures[index] = error
                dropped.set()
            finally:
                memory.settle()
                gate.leave(footprints[index])

    ends = [Event() for _ in range(count)]
    with stage(label, sum(map(size, jobs))) as advance:
        try:
            for ended in ends:
                Thread(target=copy_context().run, args=(serve, ended), daemon=True).start()
            for ended in ends:
                while not ended.wait(0.2):  # A signal may go to another thread, and then wakes no one.
                    pass
        except BaseException:
            dropped.set()
            deadline = monotonic() + _GRACE_SECONDS
            for ended in ends:
                ended.wait(deadline - monotonic())
            raise
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(jobs))]
