"""An artifact's tensors in memory, with no restored copy on disk."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ..backends.cpu import CpuBackend
from ..execution.checksums import digest_of
from ..execution.reading import restored_values
from ..execution.verification import refuse_damaged
from ..runtime.errors import DamagedError, InputError
from ..runtime.jobs import Resources
from ..sources.tensor import ARRAY_TYPES, Tensor, Values
from ..targets import open_artifact
from ..targets.artifact import Artifact, Restorable

_COPIED = {"BOOL": "?", "F64": "<f8", "C64": "<c8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


class LazyTensors(Mapping[str, Values]):
    """Each is checked and decoded whenever it is asked for, and none is kept."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._backend = artifact, CpuBackend()
        self._checksums = {file: artifact.checksums(file) for file in artifact.files}
        self._spans = {
            file: sorted((span.start, span.stop, name) for name, span in checksums.spans.items() if span)
            for file, checksums in self._checksums.items()
        }
        self._bands = defaultdict[str, list[Restorable]](list)
        for band in artifact.restorables():
            self._bands[band.name].append(band)

    def __len__(self) -> int:
        return len(self._bands)

    def __iter__(self) -> Iterator[str]:
        return iter(self._bands)

    def __contains__(self, name: object) -> bool:
        return name in self._bands

    def __getitem__(self, name: str) -> Values:
        if name not in self._bands:
            raise KeyError(name)
        bands = self._bands[name]
        self._check([part.data for band in bands for part in band.parts])
        last = bands[-1]
        if last.dtype not in ARRAY_TYPES:
            if last.dtype not in _COPIED:
                raise InputError(f"{name}: NumPy has no dtype for {last.dtype}; `restore` the artifact instead")
            return last.parts[0].data.raw().read(range(1)).view(_COPIED[last.dtype]).reshape(last.shape)
        dtype = np.float16 if last.dtype == "F16" else np.float32
        if 0 in last.shape:
            return np.empty(last.shape, dtype)
        values = [restored_values(self._artifact.path, band, self._backend).reshape(-1) for band in bands]
        shape = [pair[1] for pair in last.slices if pair] if last.slices else last.restored_shape
        return (np.concatenate(values) if values[1:] else values[0]).astype(dtype, copy=False).reshape(shape)

    def file(self, name: str) -> bytes:
        """One that a container carries, such as config.json."""
        carried = self._artifact.carried
        if name not in carried:
            raise InputError(f"{self._artifact.path}: it does not carry {name}; take that from its source")
        self._check([carried[name]])
        return self._artifact.carried_file(name)

    def _check(self, stored: list[Tensor]) -> None:
        for file, at in {
            (tensor.path, bisect_right(self._spans[tensor.path], (tensor.offset + 1,)))
            for tensor in stored
            if tensor.bytes
        }:
            start, stop, name = self._spans[file][at - 1]
            if digest_of(file, range(start, stop)).encode() != self._checksums[file].wanted[name]:
                raise DamagedError(f"{file}: {name} does not match its checksum; copy or build it again")


def load(artifact: str | Path) -> LazyTensors:
    """The tensors that `restore` would write, as NumPy arrays by name. NumPy has no BF16, so those come as float32."""
    opened = open_artifact(Path(artifact).absolute())
    refuse_damaged(opened, Resources(), header_only=True)
    return LazyTensors(opened)
