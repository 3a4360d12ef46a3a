"""The statistics file: for each matrix, what its errors cost in KL divergence. A safetensors file.

A row's error e costs about share * e H e' nats a token. A matrix is one vector of 32-bit words: its rows' shares,
then H, whole or in low rank, and since version 2 its fingerprints. docs/calibration.md has the layout.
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
from pydantic import PositiveInt

from ..formats.arrays import Floats
from ..formats.low_rank import AnyHessian, LowRank
from ..models.families.base import Settings
from ..runtime.documents import Document, load_json, parse
from ..runtime.errors import InputError
from ..runtime.files import replacing, write_at
from ..sources.file_type import file_type
from ..sources.safetensors.file import read_metadata, read_tensors
from ..sources.scan import Chunks, Scan, digest, read_run
from ..sources.tensor import Tensor
from ..targets.layout import Layout
from ..targets.safetensors_header import Entry, compact, lay_out
from .fingerprints import ROUNDINGS, Fingerprints

_KEY = "tensorroll.statistics"
_SPARE_BYTES = 160
"""For each matrix's entry in the manifest, which is written last."""
WHOLE_COLUMNS = 1024


@dataclass(frozen=True)
class MeasuredMatrix:
    hessian: AnyHessian
    shares: Floats
    """Of each row; they sum to 1."""
    samples: float
    """How many equally weighted tokens would have estimated the Hessian as well."""


class MatrixEntry(Document):
    weights: str
    """A digest of the tensor of that name in the checkpoint; empty where it is not simply one of those."""
    shape: tuple[PositiveInt, PositiveInt] | None = None
    """Outputs and inputs. Version 1 has neither this nor fingerprints."""
    rank: PositiveInt | None = None
    """Of its Hessian, unless that is whole."""
    digest: str = ""
    samples: float = 0


class StatisticsManifest(Document):
    statistics_version: Literal[1, 2] = 2
    model: str
    revision: str | None = None
    text: str
    tokens: int
    matrices: dict[str, MatrixEntry]
    others: dict[str, str] | None = None
    """Digests of the checkpoint's other tensors."""
    settings: Settings | None = None


def rank_for(shape: tuple[int, ...], expert: bool) -> int | None:
    """None for a whole Hessian. The ranks keep a large model's statistics under a tenth of its BF16 weights."""
    rows, columns = shape
    if columns <= (WHOLE_COLUMNS // 4 if expert else WHOLE_COLUMNS) or (columns <= 2048 and rows >= 11 * columns):
        return None
    return min(512, max(rows // 8, 192), columns // 2) // 8 * 8 if expert else 512


def weights_digest(chunks: Chunks) -> str:
    return xxhash.xxh3_128_hexdigest("".join(chunks.digests).encode())


def _lower_triangle(columns: int) -> np.ndarray:
    return np.tri(columns, dtype=bool)


def _lengths(shape: tuple[int, ...], entry: MatrixEntry) -> tuple[int, int]:
    """In 32-bit words: of the statistics, and of all."""
    (rows, columns), rank = shape, entry.rank
    count = rows + (columns + rank + -(-columns * rank // 4) if rank else columns * (columns + 1) // 2)
    return count, count + ((2 * ROUNDINGS + 3) * rows + 2 * (ROUNDINGS - 1) * columns) * bool(entry.shape)


def stored_bytes(shape: tuple[int, int], rank: int | None) -> int:
    return 4 * _lengths(shape, MatrixEntry(weights="", shape=shape, rank=rank))[1]


def _packed(hessian: AnyHessian) -> list[Floats]:
    """A vector, taken where H has a unit diagonal, is a scale and a byte a value. The damping dwarfs their error."""
    if not isinstance(hessian, LowRank):
        return [hessian[_lower_triangle(len(hessian))]]
    with np.errstate(all="ignore"):
        unit = np.nan_to_num(hessian.vectors / np.sqrt(hessian.entries)[:, None], posinf=0, neginf=0)
    scales = np.abs(unit).max(0) / np.float32(127)
    codes = np.rint(unit / np.where(scales > 0, scales, 1)).astype(np.int8)
    return [hessian.entries, scales, codes.reshape(-1).view(np.float32)]


def _unpacked(words: Floats, columns: int, rank: int | None) -> AnyHessian:
    if not rank:
        hessian, lower = np.empty((columns, columns), np.float32), _lower_triangle(columns)
        hessian[lower] = hessian.T[lower] = words
        return hessian
    entries, scales, codes = np.split(words, [columns, columns + rank])
    vectors = codes.view(np.int8)[: columns * rank].reshape(columns, rank) * scales
    with np.errstate(all="ignore"):
        vectors *= np.sqrt(entries / np.maximum(np.einsum("ij,ij->i", vectors, vectors), 1))[:, None]
    return LowRank(entries.copy(), vectors)


def is_statistics(path: Path) -> bool:
    return _KEY in file_type(path).marks


class StatisticsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not is_statistics(path):
            cause = "not a statistics file" if path.is_file() else "cannot be read"
            raise InputError(f"{path}: {cause}; make one with `tensorroll calibrate`")
        self._tensors = {tensor.name: tensor for tensor in read_tensors(path)}
        try:
            self.manifest = parse(StatisticsManifest, load_json(read_metadata(path)[_KEY], path), path)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: its manifest is damaged; run `tensorroll calibrate` again") from error
        self.digest = xxhash.xxh3_128_hexdigest(self.manifest.as_fixed_bytes())

    def check(self, settings: Settings, scans: Mapping[str, Scan], needed: Iterable[str]) -> None:
        """Fails if a setting or a tensor has changed since calibration, or a needed tensor was not there."""
        manifest = self.manifest
        digests = {name: entry.weights for name, entry in manifest.matrices.items() if entry.weights} | (
            manifest.others or {}
        )
        wrong = [name for name in needed if name not in digests]
        wrong += [
            name for name, scanned in scans.items() if digests.get(name) not in (None, weights_digest(scanned.chunks))
        ]
        wrong += [key for key, value in (manifest.settings or {}).items() if settings.get(key, value) != value]
        if wrong:
            raise self.of_another_model(f"whose {wrong[0]} is not this checkpoint's")

    def of_another_model(self, cause: str, more: str = "") -> InputError:
        remedy = f"run `tensorroll calibrate` on this model's checkpoint{more}"
        return InputError(f"{self.path}: it was measured on {self.manifest.model}, {cause}; {remedy}")

    def shape(self, name: str) -> tuple[int, int]:
        entry = self.manifest.matrices.get(name)
        if not (entry and entry.shape):
            raise InputError(f"{self.path}: it has no fingerprints of {name}; run `plan` again")
        return entry.shape

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        entry, tensor = self.manifest.matrices.get(name), self._tensors.get(name)
        if not (entry and tensor and tensor.dtype == "F32") or tensor.shape != _lengths(shape, entry)[1:]:
            raise InputError(f"{self.path}: it has no statistics for {name} as a {shape[0]}x{shape[1]} matrix")
        return tensor

    def fingerprints(self, name: str) -> Fingerprints:
        """Unchecked: damaged ones match nothing."""
        shape = self.shape(name)
        span = range(*_lengths(shape, self.manifest.matrices[name]))
        words = read_run(self._tensor(name, shape), span, None)[:, 0]
        rows, columns = np.split(words[: -shape[0]].view("<u8"), [(ROUNDINGS + 1) * shape[0]])
        return Fingerprints(rows.reshape(-1, shape[0]), columns.reshape(-1, shape[1]), words[-shape[0] :].view("<f4"))

    def read(self, name: str, shape: tuple[int, ...]) -> MeasuredMatrix:
        (rows, columns), values = shape, self._tensor(name, shape).read(range(1))[0]
        entry = self.manifest.matrices[name]
        if digest(values) != entry.digest:
            raise InputError(f"{self.path}: the statistics of {name} are damaged; run `tensorroll calibrate` again")
        hessian = _unpacked(values[rows : _lengths(shape, entry)[0]], columns, entry.rank)
        return MeasuredMatrix(hessian, values[:rows].copy(), entry.samples)


class Writer:
    """Takes the matrices in any order, one at a time."""

    def __init__(self, file: int, manifest: StatisticsManifest) -> None:
        self._file, self.manifest = file, manifest.model_copy(deep=True)
        counts = {name: _lengths(entry.shape, entry)[1] for name, entry in manifest.matrices.items() if entry.shape}
        self._entries = [Entry(name, "F32", (count,), 4 * count) for name, count in counts.items()]
        layout = self._layout(len(self._layout(0).header) + _SPARE_BYTES * len(counts))
        self._header_bytes, self.bytes = len(layout.header), layout.bytes
        self._spans = {
            entry.key: (at, at + entry.bytes) for entry, at in zip(self._entries, layout.offsets, strict=True)
        }

    def _layout(self, header_bytes: int) -> Layout:
        return lay_out({_KEY: compact(self.manifest.as_json())}, self._entries, header_bytes=header_bytes)

    def add(self, name: str, measured: MeasuredMatrix, prints: Fingerprints) -> MatrixEntry:
        bits = (array.reshape(-1).view(np.float32) for array in prints)
        values = np.concatenate([measured.shares, *_packed(measured.hessian), *bits], dtype=np.float32)
        assert values.nbytes == len(range(*self._spans[name])), "its Hessian has the rank that the manifest foresaw"
        write_at(self._file, values.data, self._spans[name][0])
        facts = {
            "digest": digest(values),
            "samples": round(measured.samples, 1) if math.isfinite(measured.samples) else 0,
        }
        self.manifest.matrices[name] = self.manifest.matrices[name].model_copy(update=facts)
        return self.manifest.matrices[name]

    def keep(self, name: str, entry: MatrixEntry) -> bool:
        """Takes a matrix that an earlier run added, if the file still holds it."""
        begin, end = self._spans[name]
        hasher, self.manifest.matrices[name] = xxhash.xxh3_128(), entry
        for at in range(begin, end, 1 << 20):
            hasher.update(os.pread(self._file, min(1 << 20, end - at), at))
        return hasher.hexdigest() == entry.digest

    def finish(self) -> None:
        os.ftruncate(self._file, self.bytes)
        write_at(self._file, self._layout(self._header_bytes).header, 0)


@contextmanager
def writing(path: Path, manifest: StatisticsManifest, resumable: bool = False) -> Iterator[Writer]:
    with replacing(path, resumable) as file:
        writer = Writer(file, manifest)
        yield writer
        writer.finish()
