"""Jobs on Dask distributed. Workers read the weights and write the pieces themselves; only descriptions travel."""

import logging
import os
import pickle
import secrets
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from itertools import islice
from multiprocessing import resource_tracker
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from ..runtime.errors import InputError, TensorRollError, UnavailableError
from ..runtime.memory import Footprint, available, resident
from ..runtime.parallel import Job, Result, usable_cores
from . import worker
from .worker import Requirements

_CONNECT_SECONDS, _DESERTED_SECONDS = 10, 60
_TASKS_A_THREAD = 4


class DaskCluster:
    def __init__(self, client: Any, address: str, requirements: Requirements) -> None:
        self._client, self._address, self._requirements = client, address, requirements
        self.marks = requirements.marks

    @property
    def threads(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def _on_each(self, function: Callable[..., object], *arguments: object) -> None:
        for address, failure in self._client.run(function, *arguments, on_error="return").items():
            if isinstance(failure, TensorRollError):
                raise type(failure)(f"worker {address}: {failure}")
            if isinstance(failure, Exception) and not isinstance(failure, OSError):  # That is a lost worker.
                raise UnavailableError(f"worker {address}: {failure}; install this release of tensorroll on it")

    def check(self) -> None:
        def installed() -> None:  # Defined here, so that it travels by value to a worker that lacks the package.
            __import__("tensorroll_cli.execution.worker")

        try:
            self._client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError as error:
            raise UnavailableError(f"{self._address} has no workers; start one: dask worker {self._address}") from error
        self._on_each(installed)
        self._on_each(worker.check, self._requirements)

    def require(self, footprint: Footprint) -> None:
        self._on_each(worker.require, self._requirements, footprint)

    def run(
        self, work: Callable[[Job], Result], tasks: Sequence[Sequence[Job]], footprints: Sequence[Footprint]
    ) -> Iterator[tuple[int, list[Result]]]:
        """Dask runs a lost worker's tasks again. `work` is sent once, and unpacked once on each worker."""
        if not tasks:
            return
        self.require(max(footprints, key=lambda footprint: footprint.bytes))
        name = secrets.token_hex(8)
        packed = self._client.submit(
            bytes, zlib.compress(pickle.dumps((self._requirements, work)), 1), key=f"work-{name}"
        )
        waiting = iter(range(len(tasks)))
        running: dict[int, Any] = {}
        finished: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        wanted = _TASKS_A_THREAD * self.threads
        workers_seen_at = checked_at = time.monotonic()
        try:
            while True:
                for index in islice(waiting, max(wanted - len(running), 0)):
                    arguments = name, packed, pickle.dumps((tasks[index], footprints[index]))
                    running[index] = self._client.submit(worker.serve, *arguments, key=f"task-{name}-{index}")
                    running[index].add_done_callback(lambda future, index=index: finished.put((index, future)))
                if not running:
                    return
                with suppress(Empty):
                    index, future = finished.get(timeout=0.2)
                    yield index, self._result(running.pop(index))
                now = time.monotonic()
                if now > checked_at + 2:
                    checked_at = now
                    threads = self._living_threads()
                    wanted = _TASKS_A_THREAD * max(threads, 1)
                    if threads:
                        workers_seen_at = now
                    if now > workers_seen_at + _DESERTED_SECONDS:
                        raise TensorRollError(f"{self._address} has lost its workers; start some, and run again")
        finally:
            for future in (packed, *running.values()):
                future.release()

    def _living_threads(self) -> int:
        if self._client.status != "running":
            raise TensorRollError(f"{self._address}: the scheduler is gone; start it, and run again to carry on")
        with suppress(OSError):
            return sum(self._client.nthreads().values())
        return 0

    def _result(self, future: Any) -> Any:
        from distributed import KilledWorker

        try:
            return future.result()
        except UnavailableError as error:
            raise UnavailableError(f"on a worker of {self._address}: {error}", *error.causes) from error
        except KilledWorker as error:
            raise TensorRollError(
                f"{self._address}: several workers died on one task; if they run out of memory, give a lower --memory"
            ) from error
        except CancelledError as error:
            raise TensorRollError(f"{self._address}: the scheduler is gone; start it, and run again") from error


@contextmanager
def connected(
    address: str, inputs: Sequence[Path], marked: Sequence[Path], threads: int | None, cap: int | None
) -> Iterator[DaskCluster]:
    """Once every worker has shown that it runs this code, and sees the inputs and a token in each of `marked`."""
    if find_spec("distributed") is None:
        raise UnavailableError(
            "--cluster needs Dask, from the cluster extra; in a clone of tensorroll, run: pip install '.[cluster]'"
        )
    import dask
    from distributed import Client

    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        place: Any = address
        if address == "local":
            count = threads or usable_cores()
            scratch = stack.enter_context(TemporaryDirectory(prefix="tensorroll-"))
            cap = cap or resident() + available() // 2 // count
            stack.enter_context(dask.config.set({"temporary-directory": scratch, **worker.LOCAL_SETTINGS}))
            place = _start(count)
            stack.callback(_stop, place)
        try:
            client = Client(place, timeout=_CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise InputError(f"--cluster {address}: give `local`, or an address like tcp://host:8786") from error
        except (OSError, TimeoutError) as error:
            raise UnavailableError(f"{address}: no Dask scheduler answers; start one with `dask scheduler`") from error
        stack.callback(client.close)
        marks = {path: secrets.token_hex(8) for path in marked}
        for path, text in marks.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            stack.callback(path.unlink, missing_ok=True)
        cluster = DaskCluster(client, address, Requirements(worker.versions(), worker.file_states(inputs), marks, cap))
        cluster.check()
        yield cluster


def _start(count: int) -> Any:
    """Ctrl-C is the command's to handle, so the workers inherit a mask that keeps it from them."""
    from distributed import LocalCluster

    resource_tracker.ensure_running()  # Starting it lifts the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        )
    except RuntimeError as error:
        raise UnavailableError(
            "the local workers did not start; they import the script that calls tensorroll, so put that call under "
            '`if __name__ == "__main__":`'
        ) from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stop(local: Any) -> None:
    """Its workers hold nothing worth waiting for, and may be in the middle of a long job."""
    for nanny in local.workers.values():
        nanny.auto_restart = False
        with suppress(AttributeError, TypeError, ProcessLookupError):
            os.kill(nanny.pid, signal.SIGKILL)
    local.close()
