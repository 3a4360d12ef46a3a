"""Calibration's place in its work, and the tensors that wait on the disk. Both outlast a kill."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from ..runtime.files import naming_a_full_disk, sync
from ..runtime.journal import Section
from ..runtime.observer import stage

_KEY = "progress"
_SECONDS, _SHARE = 1.0, 0.1
"""It saves its state this often, unless that would take more than this share of the time."""


def _bytes_of(values: Tensor) -> memoryview:
    return values.view(-1).view(torch.uint8).numpy().data


class SavedSteps:
    """The work is a row of phases, each a row of steps. Files only grow, so an earlier length is an earlier state."""

    def __init__(self, folder: Path, kept: Section, commit: Callable[[], None]) -> None:
        self._folder, self._kept, self._commit = folder, kept, commit
        self._digests: dict[str, xxhash.xxh3_128] = {}
        self._unflushed: set[str] = set()
        self._state: str | None = None
        self._phase, self._reached, self._due = 0, (0, 0), time.monotonic() + _SECONDS
        folder.mkdir(parents=True, exist_ok=True)

    def resume(self) -> bool:
        """False if a file is no longer as it was left."""
        phase, step, state, files = self._kept.done.get(_KEY) or (0, 0, None, {})
        digests = {name: xxhash.xxh3_128() for name in files}
        for name, (length, digest) in files.items():
            with (self._folder / name).open("a+b") as file:
                file.truncate(length)
                file.seek(0)
                while data := file.read(1 << 20):
                    digests[name].update(data)
            if digests[name].hexdigest() != digest:
                return False
        self._reached, self._state, self._digests = (phase, step), state, digests
        return True

    def append(self, name: str, values: Tensor) -> None:
        data = _bytes_of(values.detach().cpu().contiguous())
        path = self._folder / name
        with naming_a_full_disk(path), path.open("ab" if name in self._digests else "wb") as file:
            file.write(data)
        self._digests.setdefault(name, xxhash.xxh3_128()).update(data)
        self._unflushed.add(name)

    def read(self, name: str, *tensors: Tensor, offset: int = 0, gap: int = 0) -> None:
        """Fills the tensors, one after another, and skips `gap` bytes after each."""
        with (self._folder / name).open("rb") as file:
            file.seek(offset)
            for tensor in tensors:
                host = tensor if tensor.is_cpu else torch.empty_like(tensor, device="cpu")
                file.readinto(_bytes_of(host))
                tensor.copy_(host)
                file.seek(gap, 1)

    def forget(self, name: str) -> None:
        """Its file goes once no saved state needs it."""
        self._digests.pop(name, None)

    def steps(self, label: str, count: int, unit: str, state: Sequence[Tensor]) -> Iterator[int]:
        """Those of the next phase that are left. `state` is all that later steps and phases need, changed in place."""
        self._phase += 1
        if self._phase < self._reached[0]:
            return
        first = self._reached[1] if self._phase == self._reached[0] else 0
        if first and self._state:
            self.read(self._state, *state)
        with stage(label, count, unit) as advance:
            advance(first)
            for step in range(first, count):
                yield step
                advance(1)
                if time.monotonic() > self._due:
                    self._save(step + 1, state)

    def _save(self, step: int, state: Sequence[Tensor]) -> None:
        started = time.monotonic()
        self.forget(self._state or "")
        self._state = f"state-{self._phase}-{step}"
        for tensor in state:
            self.append(self._state, tensor)
        for name in self._unflushed & self._digests.keys():
            sync(self._folder / name)
        self._unflushed.clear()
        files = {
            name: ((self._folder / name).stat().st_size, digest.hexdigest()) for name, digest in self._digests.items()
        }
        self._kept.add(_KEY, (self._phase, step, self._state, files))
        self._commit()
        for path in self._folder.iterdir():
            if path.name not in files:
                path.unlink()
        self._due = time.monotonic() + max(_SECONDS, (time.monotonic() - started) / _SHARE)
