"""The cap on this process's resident size. Each job says what it needs, and waits until that fits."""

import ctypes
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Condition
from typing import NamedTuple

import psutil

from .errors import CapError
from .sizes import show_size

_SLACK = 12 << 20
"""For threads' stacks, and code that is yet to be paged in."""
_HOARD = 128 << 20
"""What glibc may keep of the memory that one thread has freed."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_CGROUPS, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self")


class Footprint(NamedTuple):
    """In bytes. `shared` is held from the first to the last of the neighbouring jobs of one `group`."""

    per_job: int
    what: str = "this"
    shared: int = 0
    group: Hashable = None

    @property
    def bytes(self) -> int:
        return self.per_job + self.shared


def _number(path: Path, pattern: str = r"(\d+)") -> int | None:
    with suppress(OSError):
        if match := re.search(f"^{pattern}", path.read_text(), re.MULTILINE):
            return int(match[1])
    return None


def _left_in_containers() -> Iterator[int]:
    """Under each cgroup limit above this process, of version 1 or 2. The page cache gives way, so it is not counted."""
    listed = (_OWN / "cgroup").read_text() if (_OWN / "cgroup").exists() else ""
    for controller, path in re.findall(r"^\d+:(|memory):/(.*)", listed, re.MULTILINE):
        for folder in (_CGROUPS / controller / part for part in (Path(path), *Path(path).parents)):
            if limit := _number(folder / ("memory.limit_in_bytes" if controller else "memory.max")):
                yield max(limit - (_number(folder / "memory.stat", r"(?:anon|total_rss) (\d+)") or 0), 0)


def available() -> int:
    return min([psutil.virtual_memory().available, *_left_in_containers()])


def resident() -> int:
    return psutil.Process().memory_info().rss


def _peak() -> int:
    return 1024 * (_number(_OWN / "status", r"VmHWM:\s*(\d+)") or 0)


def _glibc(function: str, *arguments: int) -> None:
    with suppress(AttributeError):
        getattr(ctypes.CDLL(None), function)(*arguments)


def return_freed_memory() -> None:
    """To the system, from glibc, which otherwise keeps it for later."""
    _glibc("malloc_trim", 0)


class Memory:
    def __init__(self, cap: int | None = None, own_process: bool = False) -> None:
        """Without a cap, the work may add half of what is available. Only our own process has its allocator tuned."""
        self._own_process = own_process
        self._tight = False
        self.given = cap
        self._earlier_peak = _peak()
        self.cap = resident() + available() // 2 if cap is None else cap
        self._admitted = -1

    def admit(self, largest_step: Footprint, later: int) -> None:
        """Checks a whole command at its start. Steps up to this size then pass `require` without another check."""
        self.require(largest_step, later)
        self._admitted = max(self._admitted, largest_step.bytes)

    def require(self, footprint: Footprint, later: int = 0) -> None:
        """Refuses a cap that leaves no room for this step, once `later` more bytes have been taken for good."""
        if footprint.bytes <= self._admitted:
            return
        held = self._held() + later
        least = held + footprint.bytes
        peak = _peak()
        if peak > self._earlier_peak:  # Reading a vocabulary or a document can take more than any step does.
            least = max(least, peak)
        if least > self.cap:
            cap = "the default cap, half of the memory that is available," if self.given is None else "--memory"
            raise CapError(
                f"{cap} is {show_size(self.cap)}, but {footprint.what} takes {show_size(footprint.bytes)}, beside "
                f"{show_size(least - footprint.bytes)} for the program; "
                f"give at least --memory {-(-least // 10**6) + 3}MB"
            )

    def room(self, footprint: Footprint, threads: int = 1, later: int = 0) -> int:
        """The bytes that are left for jobs, of which this is the largest. It also tunes the allocator to suit."""
        room = self.cap - self._held() - later
        roomy = room >= threads * (2 * footprint.bytes + _HOARD)
        self._tight = not roomy
        # Without room, each large array comes from the system and goes back to it. That can take twice as long, and
        # it is how Dask sets up its workers.
        if self._own_process:
            _glibc("mallopt", _M_TRIM_THRESHOLD, 64 << 20 if roomy else 256 << 10)
            _glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20 if roomy else 256 << 10)
        return room - threads * _HOARD if roomy else max(room, footprint.bytes)

    def settle(self) -> None:
        """After a job. An allocator that is not tuned keeps what was freed, until it is told to give it back."""
        if not self._own_process and self._tight:
            return_freed_memory()

    def _held(self) -> int:
        if resident() > self.cap // 16:
            return_freed_memory()
        return resident() + _SLACK


class Gate:
    """Admits jobs in the order in which they ask."""

    def __init__(self, room: int) -> None:
        self._free, self._changed = room, Condition()
        self._running: dict[Hashable, int] = {}
        self._last = Footprint(0)

    def enter(self, footprint: Footprint) -> None:
        """One caller at a time. A job that is alone is admitted whatever it needs."""
        with self._changed:
            last, self._last = self._last, footprint
            joins = footprint.group is not None and footprint.group == last.group
            if not joins and not self._running.get(last.group):
                self._free += last.shared
            wanted = footprint.per_job if joins else footprint.bytes
            self._changed.wait_for(lambda: wanted <= self._free or not self._running)
            self._free -= wanted
            self._running[footprint.group] = self._running.get(footprint.group, 0) + 1

    def leave(self, footprint: Footprint) -> None:
        with self._changed:
            self._free += footprint.per_job
            if left := self._running.pop(footprint.group) - 1:
                self._running[footprint.group] = left
            elif footprint.group != self._last.group:
                self._free += footprint.shared
            self._changed.notify_all()
