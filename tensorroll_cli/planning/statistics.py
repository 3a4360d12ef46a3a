"""The statistics file: for each matrix, what its errors cost in KL divergence. A safetensors file.

A row's error e costs about share * e H e' nats a token.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash

from ..formats.hessian import Floats
from ..models.language import LanguageModel
from ..models.parameters import Parameter
from ..runtime.documents import Document, load_json, parse
from ..runtime.errors import InputError
from ..runtime.files import replacing, write_at
from ..sources.file_type import file_type
from ..sources.safetensors.file import read_metadata, read_tensors
from ..sources.scan import Chunks, Scan, digest
from ..targets.layout import Layout
from ..targets.safetensors_header import Entry, compact, lay_out

_KEY = "tensorroll.statistics"
_SPARE_BYTES = 160
"""For each matrix's entry in the manifest, which is written last."""


@dataclass(frozen=True)
class MatrixStatistics:
    hessian: Floats
    shares: Floats
    """Of each row; they sum to 1."""
    samples: float
    """How many equally weighted tokens would have estimated the Hessian as well."""


class MatrixEntry(Document):
    weights: str
    """A digest of the tensor that it was measured on."""
    digest: str = ""
    samples: float = 0


class Manifest(Document):
    statistics_version: Literal[1] = 1
    model: str
    revision: str | None = None
    text: str
    tokens: int
    matrices: dict[str, MatrixEntry]
    others: dict[str, str] | None = None
    """Digests of the norms, biases and position tables."""
    settings: dict[str, str | bool | int | float] | None = None


def weights_digest(chunks: Chunks) -> str:
    return xxhash.xxh3_128_hexdigest("".join(chunks.digests).encode())


def _lower_triangle(columns: int) -> np.ndarray:
    return np.tri(columns, dtype=bool)


def is_statistics(path: Path) -> bool:
    return _KEY in file_type(path).marks


class Statistics:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not is_statistics(path):
            cause = "not a statistics file" if path.is_file() else "cannot be read"
            raise InputError(f"{path}: {cause}; make one with `tensorroll calibrate`")
        self._tensors = {tensor.name: tensor for tensor in read_tensors(path)}
        try:
            self.manifest = parse(Manifest, load_json(read_metadata(path)[_KEY], path), path)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: its manifest is damaged; run `tensorroll calibrate` again") from error
        self.digest = xxhash.xxh3_128_hexdigest(self.manifest.as_fixed_bytes())

    def check(self, language: LanguageModel, scans: Mapping[str, Scan], matrices: Iterable[Parameter]) -> None:
        """Fails unless this is the model that was calibrated."""
        manifest = self.manifest
        digests = {name: entry.weights for name, entry in manifest.matrices.items()} | (manifest.others or {})
        exact = [one for one in language.parameters if manifest.others and not one.role.matrix]
        names = [one.source.name for one in (*matrices, *exact)]
        wrong = [name for name in names if digests.get(name) != weights_digest(scans[name].chunks)]
        wrong += [key for key, value in (manifest.settings or {}).items() if language.settings.get(key, value) != value]
        if wrong:
            raise InputError(
                f"{self.path}: it was measured on {manifest.model}, whose {wrong[0]} is not this checkpoint's; "
                "run `tensorroll calibrate` on this one"
            )

    def read(self, name: str, shape: tuple[int, ...]) -> MatrixStatistics:
        entry, tensor, (rows, columns) = self.manifest.matrices.get(name), self._tensors.get(name), shape
        if entry is None or tensor is None or tensor.shape != (rows + columns * (columns + 1) // 2,):
            raise InputError(f"{self.path}: it has no statistics for {name} as a {rows}x{columns} matrix")
        values = tensor.read(range(1))[0]
        if digest(values) != entry.digest:
            raise InputError(f"{self.path}: the statistics of {name} are damaged; run `tensorroll calibrate` again")
        hessian, lower = np.empty((columns, columns), np.float32), _lower_triangle(columns)
        hessian[lower] = hessian.T[lower] = values[rows:]
        return MatrixStatistics(hessian, values[:rows].copy(), entry.samples)


class Writer:
    """Takes the matrices in any order, one at a time."""

    def __init__(self, file: int, manifest: Manifest, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._file, self.manifest = file, manifest.model_copy(deep=True)
        counts = {name: rows + columns * (columns + 1) // 2 for name, (rows, columns) in shapes.items()}
        self._entries = [Entry(name, "F32", (count,), 4 * count) for name, count in counts.items()]
        layout = self._layout(len(self._layout(0).header) + _SPARE_BYTES * len(shapes))
        self._header_bytes, self.bytes = len(layout.header), layout.bytes
        self._spans = {one.key: (at, at + one.bytes) for one, at in zip(self._entries, layout.offsets, strict=True)}

    def _layout(self, header_bytes: int) -> Layout:
        return lay_out({_KEY: compact(self.manifest.as_json())}, self._entries, header_bytes=header_bytes)

    def add(self, name: str, found: MatrixStatistics) -> MatrixEntry:
        values = np.concatenate([found.shares, found.hessian[_lower_triangle(len(found.hessian))]], dtype=np.float32)
        write_at(self._file, values.data, self._spans[name][0])
        facts = {"digest": digest(values), "samples": round(found.samples, 1) if math.isfinite(found.samples) else 0}
        self.manifest.matrices[name] = self.manifest.matrices[name].model_copy(update=facts)
        return self.manifest.matrices[name]

    def keep(self, name: str, entry: MatrixEntry) -> bool:
        """Takes a matrix that an earlier run added, if the file still holds it."""
        begin, end = self._spans[name]
        found, self.manifest.matrices[name] = xxhash.xxh3_128(), entry
        for at in range(begin, end, 1 << 20):
            found.update(os.pread(self._file, min(1 << 20, end - at), at))
        return found.hexdigest() == entry.digest

    def finish(self) -> None:
        os.ftruncate(self._file, self.bytes)
        write_at(self._file, self._layout(self._header_bytes).header, 0)


@contextmanager
def writing(
    path: Path, manifest: Manifest, shapes: Mapping[str, tuple[int, ...]], resumable: bool = False
) -> Iterator[Writer]:
    with replacing(path, resumable) as file:
        writer = Writer(file, manifest, shapes)
        yield writer
        writer.finish()
