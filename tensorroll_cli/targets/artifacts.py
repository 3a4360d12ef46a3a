"""From the path that a user gives to the artifact that it belongs to."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..runtime.errors import DamagedError, InputError
from ..sources.gguf.parts import named_parts, whole_path
from ..sources.safetensors.file import is_container, starts_with_key
from .compressed_tensors import NAME as COMPRESSED
from .compressed_tensors.folder import our_files
from .compressed_tensors.weights_file import CHECKSUMS


@dataclass(frozen=True)
class Located:
    target: str
    path: Path
    """What its target's reader opens."""
    written_as: Path
    """The OUT that its record lies beside."""
    files: list[Path]
    """The weight files that are there."""
    missing: list[str]
    """The names of those that are not."""

    def whole(self) -> "Located":
        if self.missing:
            raise DamagedError(f"{self.written_as}: its part {self.missing[0]} is missing; keep the parts together")
        return self


def in_our_folder(path: Path) -> bool:
    """Whether it is a compressed-tensors folder of ours, or one of its weight files."""
    return bool(our_files(path)) if path.is_dir() else starts_with_key(path, CHECKSUMS)


def locate(path: Path) -> Located:
    """Any part stands for the whole. A file of no other kind is taken for GGUF, and left to that reader to refuse."""
    if path.is_dir():
        return _folder(path)
    if in_our_folder(path):
        if path not in our_files(path.parent):
            raise InputError(f"{path}: it is one file of a {COMPRESSED} folder; give that folder")
        return _folder(path.parent)
    if is_container(path):
        return Located("roll", path, path, [path], [])
    if len(parts := named_parts(path)) == 1:
        return Located("gguf", path, path, parts, [])
    return _in_parts("gguf", path, whole_path(path), parts)


def _folder(path: Path) -> Located:
    path = path.resolve() if path.name in ("", "..") else path
    if not (files := our_files(path) or sorted(path.glob("model*.safetensors"))):
        raise InputError(f"{path}: no weights in this folder; give an artifact that `quantize` or `run` wrote")
    if count := re.search(r"-of-(\d{5})\.safetensors$", files[0].name):
        files = sorted({*files, *(path / f"model-{n + 1:05}{count[0]}" for n in range(int(count[1])))})
    return _in_parts(COMPRESSED, path, path, files)


def _in_parts(target: str, path: Path, written_as: Path, parts: list[Path]) -> Located:
    present = [part for part in parts if part.exists()]
    return Located(target, path, written_as, present, [part.name for part in parts if not part.exists()])
