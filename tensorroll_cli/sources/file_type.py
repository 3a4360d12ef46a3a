"""What a file is, by its first bytes."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ..runtime.documents import LFS_POINTER, LFS_REMEDY

AGAIN = "download or copy it again"
PICKLE_REMEDY = "pickles are never loaded; save the model as safetensors, as transformers' `save_pretrained` does"
CONTAINER = "tensorroll.sha256"
"""The mark of a roll container, which is a safetensors file but no checkpoint."""


class FileType(NamedTuple):
    container: Literal["gguf", "safetensors"] | None
    marks: frozenset[str] = frozenset()
    """Each file that we write starts with a key of ours, which still shows in a header that no longer parses."""
    fault: str | None = None
    """The cause and the remedy, where it is plainly no model at all."""


def file_type(path: Path) -> FileType:
    """What cannot be read has no type; its reader will say why."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(256)
        marks = frozenset(key.decode() for key in re.findall(rb"tensorroll\.\w+", start))
        if start.startswith(b"GGUF") or start[8:9] == b"{":
            return FileType("gguf" if start.startswith(b"GGUF") else "safetensors", marks)
        if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
            return FileType(None, marks, f"it is a PyTorch pickle, and {PICKLE_REMEDY}")
        fault = LFS_REMEDY if start.startswith(LFS_POINTER) else None
        return FileType(None, marks, fault if start else f"the file is empty; {AGAIN}")
    return FileType(None)


def is_container(path: Path) -> bool:
    return CONTAINER in file_type(path).marks
