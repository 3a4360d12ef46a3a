"""Arrays that are costly to make and wanted again later in a command. They wait on the disk."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np
import xxhash

from .. import __version__


@dataclass(frozen=True)
class Shelf:
    """What is missing or damaged, or found no room, must be made again. A cluster's workers share it."""

    folder: Path
    spare_bytes: int
    """It leaves so much of the disk free."""

    def _path(self, key: object) -> Path:
        return self.folder / f"{xxhash.xxh3_128_hexdigest(repr((__version__, key)).encode())}.npz"

    def get(self, key: object) -> dict[str, Any] | None:
        with suppress(OSError, BadZipFile, ValueError, EOFError), self._path(key).open("rb") as file:
            return dict(np.load(file))
        return None

    def put(self, key: object, arrays: Mapping[str, Any]) -> None:
        size, unfinished = sum(np.asarray(one).nbytes for one in arrays.values()), self._path(uuid4())
        with suppress(OSError):
            try:
                if shutil.disk_usage(self.folder).free > size + self.spare_bytes:
                    np.savez(unfinished, **arrays)
                    unfinished.replace(self._path(key))
            finally:
                unfinished.unlink(missing_ok=True)
