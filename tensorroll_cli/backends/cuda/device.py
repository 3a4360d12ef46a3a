"""One GPU: its context, its compiled kernels, and a few lanes on which work overlaps."""

import atexit
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from queue import LifoQueue
from threading import Lock
from typing import Any
from warnings import catch_warnings

import numpy as np
from numpy.typing import NDArray

from ...formats.protocol import RowFormat
from ...runtime.errors import TensorRollError, UnavailableError
from ...sources.tensor import Values
from . import sources, toolchain

LANES = 4
WINDOW = 1 << 23
"""The most values of any one operand that a lane holds, which bounds device memory."""
_BLOCK_THREADS = 128
_ALIGNMENT = 16

Bytes = NDArray[np.uint8]


class Device:
    def __init__(self, index: int) -> None:
        self.driver = driver = toolchain.import_driver()
        if index >= (count := driver.Device.count()):
            choice = f"give --device 0 to {count - 1}" if count else "check `nvidia-smi`"
            raise UnavailableError(f"there is no CUDA device {index}: the driver sees {count}; {choice}", "no-device")
        self.name = f"device {index}"
        with self._explained():
            card = driver.Device(index)
            self.name = f"{card.name()} (device {index})"
            self._architecture = toolchain.choose_architecture(
                card.name(), card.compute_capability(), driver.get_driver_version()
            )
            self._context = card.retain_primary_context()  # Shared with torch, and with no thread of its own.
        # Left to its destructor, pycuda would end it with cuCtxDetach, which is not for primary contexts.
        atexit.register(self._context.detach)
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[str, RowFormat | None], Any] = {}
        self._compiling: dict[str, Lock] = defaultdict(Lock)
        self._idle: LifoQueue[Lane | None] = LifoQueue()
        for _ in range(LANES):
            self._idle.put(None)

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
    def lane(self) -> Iterator["Lane"]:
        """Waits for a free lane. Inside, the context is current on this thread."""
        lane = self._idle.get()
        try:
            with self._explained():
                self._context.push()
                try:
                    lane = lane or Lane(self)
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
                except self.driver.LogicError:  # pycuda's cache is not written atomically, so an entry can be torn.
                    self._modules[name] = self.driver.module_from_buffer(self.compile(name, text, cached=False))
            return self._modules[name]

    def compile(self, name: str, text: str, cached: bool = True) -> bytes:
        from pycuda.compiler import compile

        where = {"arch": self._architecture, "cache_dir": None if cached else False}
        try:
            Path(os.environ.get("PYCUDA_CACHE_DIR", ".")).mkdir(parents=True, exist_ok=True)
            return bytes(compile(text, options=list(sources.OPTIONS), no_extern_c=True, **where))
        except self.driver.CompileError as error:
            log = error.stderr.decode(errors="replace") if isinstance(error.stderr, bytes) else error.stderr or ""
            raise UnavailableError(
                f"nvcc cannot compile {name} ({sources.first_error(log)}); check that it supports this host's g++",
                "no-compile",
            ) from error
        except OSError as error:
            raise UnavailableError(
                f"{name}: {error}; set PYCUDA_CACHE_DIR to a writable folder", "no-compile"
            ) from error


class Lane:
    """A stream, and buffers named by their role that only ever grow. Calls queue work; `fetch` and `wait` finish it."""

    def __init__(self, device: Device) -> None:
        self._device, self._driver = device, device.driver
        self.stream = self._driver.Stream()
        self._on_device: dict[str, tuple[Any, int]] = {}
        self._pinned: dict[str, Bytes] = {}
        self._spans: dict[str, list[slice]] = {}
        self._sending: set[str] = set()

    def wait(self) -> None:
        self.stream.synchronize()
        self._sending.clear()

    def reserve(self, role: str, sizes: Sequence[int]) -> list[int]:
        """The device address of each of these sizes in bytes."""
        starts = list(accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes[:-1]), initial=0))
        self._spans[role] = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        needed = max(self._spans[role][-1].stop, 1)
        if role in self._on_device and self._on_device[role][1] < needed:
            self.wait()
            self._on_device.pop(role)[0].free()
        if role not in self._on_device:
            self._on_device[role] = self._driver.mem_alloc(needed), needed
        return [int(self._on_device[role][0]) + start for start in starts]

    def _staging(self, role: str) -> Bytes:
        """Pinned memory, free to overwrite."""
        if role in self._sending:
            self.wait()
        needed = self._spans[role][-1].stop
        if role not in self._pinned or len(self._pinned[role]) < needed:
            self._pinned.pop(role, None)
            self._pinned[role] = self._driver.pagelocked_empty(max(needed, 1), np.uint8)
        return self._pinned[role][:needed]

    def send(self, role: str, arrays: Sequence[Values]) -> list[int]:
        """Copies arrays of any strides, in C order, with one transfer."""
        addresses = self.reserve(role, [array.nbytes for array in arrays])
        staging = self._staging(role)
        for span, array in zip(self._spans[role], arrays, strict=True):
            np.copyto(staging[span].view(array.dtype).reshape(array.shape), array)
        self._driver.memcpy_htod_async(addresses[0], staging, self.stream)
        self._sending.add(role)
        return addresses

    def fetch(self, role: str) -> list[Bytes]:
        """What was reserved under this role, valid until the role is next used."""
        staging = self._staging(role)
        self._driver.memcpy_dtoh_async(staging, int(self._on_device[role][0]), self.stream)
        self.wait()
        return [staging[span] for span in self._spans[role]]

    def launch(self, kernel: str, format: RowFormat | None, threads: int, *arguments: int, height: int = 1) -> None:
        """The kernel gets at least `threads` threads for each blockIdx.y below `height`."""
        function = self._device.function(kernel, format, len(arguments))
        grid = (-(-threads // _BLOCK_THREADS), height)
        function.prepared_async_call(grid, (_BLOCK_THREADS, 1, 1), self.stream, *arguments)
