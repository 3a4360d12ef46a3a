"""One GPU: its context, its compiled kernels, and a few lanes on which work overlaps."""

import atexit
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import LifoQueue
from threading import Lock
from typing import Any
from warnings import catch_warnings

from ...formats.protocol import RowFormat
from ...runtime.errors import TensorRollError, UnavailableError
from . import sources, toolchain
from .lane import Lane

LANES = 4
WINDOW = 1 << 26
"""The most values of any one operand that a lane holds: any matrix of an 8B model but its embeddings."""
_LEAST_WINDOW, _BYTES_A_VALUE = 1 << 16, 24
_THREADS_A_MULTIPROCESSOR = 256
"""As many as the kernels' launch bounds let it hold."""


class Device:
    def __init__(self, index: int) -> None:
        driver, self._compiler = toolchain.import_driver()
        self.driver = driver
        count = driver.Device.count()
        if index >= count:
            choice = f"give --device 0 to {count - 1}" if count else "check `nvidia-smi`"
            raise UnavailableError(f"there is no CUDA device {index}: the driver sees {count}; {choice}", "no-device")
        self.name = f"device {index}"
        with self._explained():
            card = driver.Device(index)
            self.name = f"{card.name()} (device {index})"
            self._architecture = self._compiler.architecture(
                card.name(), card.compute_capability(), driver.get_driver_version()
            )
            self.threads = _THREADS_A_MULTIPROCESSOR * card.get_attribute(driver.device_attribute.MULTIPROCESSOR_COUNT)
            """How many it takes to fill the card."""
            self._memory_bytes: int = card.total_memory()
            self._context = card.retain_primary_context()  # Shared with torch, and with no thread of its own.
        # Left to its destructor, pycuda would end it with cuCtxDetach, which is not for primary contexts.
        atexit.register(self._context.detach)
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[str, RowFormat | None], Any] = {}
        self._compiling: dict[str, Lock] = defaultdict(Lock)
        self._idle: LifoQueue[Lane | None] = LifoQueue()
        for _ in range(LANES):
            self._idle.put(None)

    @property
    def window(self) -> int:
        """Less than WINDOW where the lanes would take over a quarter of the card's memory."""
        return min(WINDOW, max(self._memory_bytes // (4 * LANES * _BYTES_A_VALUE), _LEAST_WINDOW))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self.driver.MemoryError as error:
            raise TensorRollError(
                f"{self.name} is out of memory ({error}); free some (see `nvidia-smi`), "
                "or give fewer --threads, another --device or --backend cpu"
            ) from error
        except self.driver.Error as error:
            raise TensorRollError(
                f"{self.name} failed or was lost ({error}); check `nvidia-smi` and run again, "
                "or give another --device or --backend cpu"
            ) from error

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        """Waits for a free lane. Inside, the context is current on this thread."""
        lane = self._idle.get()
        try:
            with self._explained():
                self._context.push()
                try:
                    lane = lane or Lane(self.driver, self.function)
                    yield lane
                finally:
                    with suppress(self.driver.Error):  # The first error is the one to report.
                        if lane:
                            lane.wait()
                    self._leave()
        finally:
            self._idle.put(lane)

    def _leave(self) -> None:
        """A lost device can fail even this. pycuda aborts the process over a context left on its stack, unless dead."""
        try:
            self._context.pop()
        except self.driver.Error:
            atexit.unregister(self._context.detach)
            with suppress(self.driver.Error), catch_warnings(action="ignore"):
                self._context.detach()
            self.driver.Context.get_current()  # Drops dead contexts from this thread's stack.
            raise

    def function(self, kernel: str, format: RowFormat | None, arguments: int) -> Any:
        """`kernel` is FILE.FUNCTION."""
        if (kernel, format) not in self._functions:
            file, _, name = kernel.partition(".")
            self._functions[kernel, format] = self._module(file, format).get_function(name).prepare("P" * arguments)
        return self._functions[kernel, format]

    def _module(self, kernel: str, format: RowFormat | None) -> Any:
        name, text = sources.source_for(kernel, format)
        with self._compiling[name]:
            if name not in self._modules:
                try:
                    self._modules[name] = self.driver.module_from_buffer(self.compile(name, text))
                except self.driver.LogicError:  # An entry of the cache may be damaged.
                    self._modules[name] = self.driver.module_from_buffer(self.compile(name, text, afresh=True))
            return self._modules[name]

    def compile(self, name: str, text: str, afresh: bool = False) -> bytes:
        return self._compiler.cubin(name, text, self._architecture, afresh)
