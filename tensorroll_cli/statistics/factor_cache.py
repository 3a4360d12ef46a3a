"""Factored Hessians, which are costly to make and wanted again later in a command. They wait on the disk."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np
import xxhash

from .. import __version__
from ..formats.hessian import Factor
from .matrix import MatrixImportance


@dataclass(frozen=True)
class FactorCache:
    """What is missing or damaged, or found no room, must be made again. A cluster's workers share it."""

    folder: Path
    spare_bytes: int
    """It leaves so much of the disk free."""

    def _path(self, key: object) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(repr((__version__, key)).encode())}.npz"

    def get(self, key: object) -> MatrixImportance | None:
        with suppress(OSError, BadZipFile, ValueError, EOFError), self._path(key).open("rb") as file:
            fields = {name: array if array.ndim else array.item() for name, array in np.load(file).items()}
            shares, note = fields.pop("shares"), fields.pop("note", None)
            return MatrixImportance(Factor(**fields), shares, note)
        return None

    def put(self, key: object, factored: MatrixImportance) -> None:
        if not isinstance(factored.importance, Factor):
            return
        fields = vars(factored.importance) | {"shares": factored.shares, "note": factored.note}
        arrays: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
        size, unfinished = sum(np.asarray(value).nbytes for value in arrays.values()), self._path(uuid4())
        with suppress(OSError):
            try:
                if shutil.disk_usage(self.folder).free > size + self.spare_bytes:
                    np.savez(unfinished, **arrays)
                    unfinished.replace(self._path(key))
            finally:
                unfinished.unlink(missing_ok=True)
