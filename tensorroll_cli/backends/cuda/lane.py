"""A stream and its buffers: how work reaches a GPU."""

import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.protocol import RowFormat
from ...runtime.sizes import rounded
from ...sources.scan import windows
from ...sources.tensor import Values

BLOCK_THREADS = 128
STAGING_BYTES = 16 << 20
"""Larger arrays pass through pinned memory a part at a time."""
_ALIGNMENT = 16

Bytes = NDArray[np.uint8]


class Lane:
    """Its buffers are named by their role, and only ever grow. Calls queue work; `fetch` and `wait` finish it."""

    def __init__(self, driver: Any, function: Callable[[str, RowFormat | None, int], Any]) -> None:
        self._driver = driver
        self._function = function
        self.stream = driver.Stream()
        self._on_device: dict[str, tuple[Any, int]] = {}
        self._pinned: dict[str, Bytes] = {}
        self._spans: dict[str, list[slice]] = {}
        self._sending: set[str] = set()
        self._side_streams: list[Any] = []
        self._kept: tuple[weakref.ref[Values], list[int]] | None = None

    def wait(self) -> None:
        self.stream.synchronize()
        self._sending.clear()

    def side_by_side(self, chains: Sequence[Callable[[], None]]) -> None:
        """Each only launches kernels, after all that is queued. A chain of small launches leaves room for others."""
        if not chains[1:]:
            return chains[0]()
        self.wait()
        main, streams = self.stream, self._side_streams
        streams += [self._driver.Stream() for _ in chains[len(streams) :]]
        try:
            for self.stream, chain in zip(streams, chains, strict=False):
                chain()
        finally:
            self.stream = main
            for stream in streams:
                stream.synchronize()

    def reserve(self, role: str, sizes: Sequence[int]) -> list[int]:
        """The device address of each of these sizes in bytes."""
        starts = list(accumulate((rounded(size, _ALIGNMENT) for size in sizes[:-1]), initial=0))
        self._spans[role] = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        needed = max(self._spans[role][-1].stop, 1)
        if role in self._on_device and self._on_device[role][1] < needed:
            self.wait()
            self._on_device.pop(role)[0].free()
        if role not in self._on_device:
            self._on_device[role] = self._driver.mem_alloc(needed), needed
        return [int(self._on_device[role][0]) + start for start in starts]

    def _staging(self, role: str, size: int) -> Bytes:
        """Pinned memory, free to overwrite."""
        if role in self._sending:
            self.wait()
        if role not in self._pinned or len(self._pinned[role]) < size:
            self._pinned.pop(role, None)
            self._pinned[role] = self._driver.pagelocked_empty(max(size, 1), np.uint8)
        return self._pinned[role][:size]

    def send(self, role: str, arrays: Sequence[Values]) -> list[int]:
        """Copies arrays of any strides, in C order: with one transfer, if they are small."""
        addresses = self.reserve(role, [array.nbytes for array in arrays])
        spans = self._spans[role]
        if spans[-1].stop <= STAGING_BYTES:
            self._transfer(role, addresses[0], arrays, spans)
            return addresses
        for address, array in zip(addresses, arrays, strict=True):
            for rows in windows(len(array) if array.size else 0, max(STAGING_BYTES // max(array[:1].nbytes, 1), 1)):
                part = array[rows.start : rows.stop]
                self._transfer(role, address + rows.start * array[:1].nbytes, [part], [slice(0, part.nbytes)])
        return addresses

    def _transfer(self, role: str, address: int, arrays: Sequence[Values], spans: Sequence[slice]) -> None:
        staging = self._staging(role, spans[-1].stop)
        for span, array in zip(spans, arrays, strict=True):
            np.copyto(staging[span].view(array.dtype).reshape(array.shape), array)
        self._driver.memcpy_htod_async(address, staging, self.stream)
        self._sending.add(role)

    def keep(self, arrays: Sequence[Values]) -> list[int]:
        """Sends a factor, unless it is the last that was sent. The first array stands for them all."""
        if not (self._kept and self._kept[0]() is arrays[0]):
            self._kept = None
            self._kept = weakref.ref(arrays[0]), self.send("factor", arrays)
        return self._kept[1]

    def fetch(self, role: str) -> list[Bytes]:
        """What was reserved under this role."""
        fetched = np.empty(self._spans[role][-1].stop, np.uint8)
        for part in windows(len(fetched), STAGING_BYTES):
            staging = self._staging(role, len(part))
            self._driver.memcpy_dtoh_async(staging, int(self._on_device[role][0]) + part.start, self.stream)
            self.wait()
            fetched[part.start : part.stop] = staging
        return [fetched[span] for span in self._spans[role]]

    def launch(self, kernel: str, format: RowFormat | None, threads: int, *arguments: int, height: int = 1) -> None:
        """The kernel gets at least `threads` threads for each blockIdx.y below `height`."""
        function = self._function(kernel, format, len(arguments))
        grid = (-(-threads // BLOCK_THREADS), height)
        function.prepared_async_call(grid, (BLOCK_THREADS, 1, 1), self.stream, *arguments)
