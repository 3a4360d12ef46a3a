"""Jobs whose results are kept in the journal, and that go to the cluster if there is one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol

from .journal import Facts, Journal, Section
from .memory import Footprint, Memory
from .observer import stage
from .parallel import Job, Result, largest, light, run_jobs, usable_cores

_TASK_BYTES = 16 << 20


class Cluster(Protocol):
    @property
    def marks(self) -> dict[Path, str]:
        """Files whose text shows a worker that this run still owns its outputs."""

    def run(
        self, work: Callable[[Job], Result], tasks: Sequence[Sequence[Job]], footprints: Sequence[Footprint]
    ) -> Iterator[tuple[int, list[Result]]]:
        """Each task's index and results, as they finish. A task's jobs run on one worker, one after another."""

    def require(self, footprint: Footprint) -> None:
        """Fails unless every worker has the memory for it."""

    @property
    def threads(self) -> int: ...


@dataclass(frozen=True)
class Resources:
    """What a command may use, and where it keeps its results."""

    threads: int = field(default_factory=usable_cores)
    memory: Memory = field(default_factory=Memory)
    cluster: Cluster | None = None
    journal: Journal | None = None

    def run_here(self, label: str, work: Callable[[Job], Result], jobs: Sequence[Job], *sizes: Any) -> list[Result]:
        return run_jobs(self.threads, self.memory, label, work, jobs, *sizes)

    def section(self, name: str, facts: Facts | None = None, as_asked: bool = True) -> Section:
        return self.journal.section(name, facts or {}, as_asked) if self.journal else Section()


@dataclass(frozen=True)
class Jobs(Generic[Job]):
    label: str
    work: Callable[[Job], Any]
    """It must be fit to pickle, read its own weights, and return something that JSON can hold."""
    key: Callable[[Job], str]
    size: Callable[[Job], int]
    footprint: Callable[[Job], Footprint] = light
    result_bytes: int = 512

    def run(self, jobs: Sequence[Job], section: Section, resources: Resources) -> list[Any]:
        """Results in the order of the jobs. A tuple may come back as a list."""
        left = [job for job in jobs if self.key(job) not in section.done]
        if workers := resources.cluster:
            self._send(workers, left, section)
        else:

            def run_and_keep(job: Job) -> None:
                section.add(self.key(job), self.work(job))

            results_bytes = self.result_bytes * len(left)
            resources.run_here(self.label, run_and_keep, left, self.size, self.footprint, results_bytes)
        return [section.done[self.key(job)] for job in jobs]

    def _send(self, workers: Cluster, jobs: Sequence[Job], section: Section) -> None:
        """Small jobs go together, as a task costs the scheduler a few milliseconds."""
        total = sum(map(self.size, jobs))
        task_bytes = min(_TASK_BYTES, total // (16 * workers.threads))
        tasks: list[list[Job]] = []
        filled = 0
        for job in jobs:
            filled += self.size(job)
            if not tasks or filled > task_bytes:
                tasks.append([])
                filled = self.size(job)
            tasks[-1].append(job)
        footprints = [largest(list(map(self.footprint, task))) for task in tasks]
        with stage(self.label, total) as advance:
            for index, results in workers.run(self.work, tasks, footprints):
                for job, result in zip(tasks[index], results, strict=True):
                    section.add(self.key(job), result)
                    advance(self.size(job))
