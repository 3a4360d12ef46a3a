"""Outputs that appear whole or not at all, and never in place of an input."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output must be a regular file, and this is not one; give another -o")
    if not next(parent for parent in path.absolute().parents if parent.exists()).is_dir():
        raise InputError(f"{path}: part of this path is a file, not a folder; give another -o")
    for written in (path, beside(path, ".partial")):
        for source in inputs:
            if written.exists() and source.exists() and written.samefile(source):
                raise InputError(f"{written}: the output is the input {source}; give another -o")


def check_document_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError(f"{path}: this command writes JSON, not a model; end the name in .json, or use `quantize`")
    check_output(path, inputs)


@contextmanager
def replacing(path: Path) -> Iterator[int]:
    """A descriptor of an empty, locked file that takes the place of `path` once the block has finished."""
    partial = beside(path, ".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held the lock may have renamed the file since it was opened here.
            taken = not os.path.samestat(os.fstat(descriptor), partial.stat())
        except (BlockingIOError, FileNotFoundError):
            taken = True
        if taken:
            raise InputError(f"{path}: another run is writing it; wait for that run, or give another -o")
        try:
            os.ftruncate(descriptor, 0)
            yield descriptor
            os.fsync(descriptor)
        except BaseException:
            partial.unlink()
            raise
        partial.replace(path)
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data).cast("B")
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as descriptor:
        write_at(descriptor, data, 0)
