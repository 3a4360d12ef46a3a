"""Spreads calls to a toolchain over processes, which are started as they are needed."""

import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing import Pipe
from queue import Empty, LifoQueue
from tempfile import TemporaryFile
from threading import Event
from typing import IO, Any

from ...runtime.errors import InputError, TensorRollError, UnavailableError, describe_exit
from ...runtime.parallel import check_wanted
from .toolchain import Toolchain

_MOST_CALLS_A_MESSAGE = 32
_POLL_SECONDS = 0.1


def _end(process: "subprocess.Popen[bytes]", log: IO[str]) -> None:
    with process, log:
        process.kill()


class Worker:
    """Not one of multiprocessing's, which would import the caller's main module again and inherit its path."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._log = TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`end` closes it)
        self._pipe, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-B", "-m", f"{__package__}.serve", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        self.end = weakref.finalize(self, _end, self.process, self._log)

    def ask(self, message: object, dropped: Event) -> Any:
        try:
            self._pipe.send(message)
            while not self._pipe.poll(_POLL_SECONDS):
                if dropped.is_set():
                    self.end()
                    raise TensorRollError("stopped")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            how = describe_exit(self.process.wait(), self._log)
            raise TensorRollError(
                f"{self._name} crashed ({how}); try fewer --threads, reinstall it, or use --backend cpu"
            ) from error
        if isinstance(answer, TensorRollError):
            if not isinstance(answer, InputError):  # A simulator that has failed is not trusted again.
                self.end()
            raise answer
        return answer


class Workers:
    def __init__(self, toolchain: type[Toolchain], simulator: str, count: int) -> None:
        self._toolchain, self._simulator, self.count = toolchain, simulator, count
        self.idle: LifoQueue[Worker] = LifoQueue()
        self._threads = ThreadPoolExecutor(count)

    def call(self, method: str, calls: Sequence[tuple[object, ...]]) -> list[Any]:
        """The result of the toolchain's method for each list of arguments. Any thread may ask."""
        size = min(-(-len(calls) // (4 * self.count)), _MOST_CALLS_A_MESSAGE) or 1
        dropped = Event()
        messages = [(method, calls[first : first + size]) for first in range(0, len(calls), size)]
        futures = [self._threads.submit(self._ask, message, dropped) for message in messages]
        try:
            for future in futures:
                while wait([future], _POLL_SECONDS).not_done:
                    check_wanted()
                check_wanted()
                future.result()
            return [result for future in futures for result in future.result()]
        finally:
            dropped.set()
            for future in futures:
                future.cancel()

    def _ask(self, message: object, dropped: Event) -> Any:
        try:
            worker = self.idle.get_nowait()
        except Empty:
            worker = self._started(dropped)
        try:
            return worker.ask(message, dropped)
        finally:
            if worker.process.poll() is None:
                self.idle.put(worker)

    def _started(self, dropped: Event) -> Worker:
        worker = Worker(self._toolchain.package)
        try:
            worker.ask((self._toolchain, self._simulator), dropped)
        except UnavailableError:
            raise
        except TensorRollError as error:
            raise UnavailableError(str(error), "crashed") from error
        return worker
