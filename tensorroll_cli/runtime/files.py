"""Outputs that appear whole or not at all, and never in place of an input."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

from .errors import InputError, TensorRollError


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def partial_of(path: Path) -> Path:
    return beside(path, ".partial")


def scratch_of(path: Path) -> Path:
    """The folder for what is needed until `path` is finished."""
    return beside(path, ".journal.d")


def file_named(text: str | Path) -> Path:
    """A Path would forget the slash."""
    if str(text).endswith("/"):
        raise InputError(f"{text}: the output is one file, and this names a folder; add the file's name")
    return Path(text)


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output must be a regular file, and this is not one; name another output")
    check_place(path, inputs)


def _is_a_stream(path: Path) -> bool:
    """When a stream is redirected to a file, /dev/stdout looks like any other link, and would be replaced."""
    with suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def check_place(path: Path, inputs: Iterable[Path]) -> None:
    if str(path) == "-" or _is_a_stream(path):
        raise InputError(f"{path}: the output cannot be a standard stream; name a file")
    if not next(parent for parent in path.absolute().parents if parent.exists()).is_dir():
        raise InputError(f"{path}: part of this path is a file, not a folder; name another output")
    taken = [one for one in (path, partial_of(path), beside(path, ".journal"), scratch_of(path)) if one.exists()]
    for written, source in product(taken, inputs):
        if source.exists() and written.samefile(source):
            raise InputError(f"{written}: the output is the input {source}; name another output")
        if any(one.is_relative_to(written.resolve()) for one in (source.resolve(), source.parent.resolve())):
            raise InputError(f"{written}: the output holds the input {source}; name another output")


def check_document_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError(f"{path}: this command writes JSON, not a model; end the name in .json, or use `quantize`")
    check_output(path, inputs)


@contextmanager
def locked(path: Path, output: Path) -> Iterator[int]:
    """A descriptor of a file that stands for `output`, and that no other run has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held the lock may have renamed the file since it was opened here.
            taken = not os.path.samestat(os.fstat(descriptor), path.stat())
        except (BlockingIOError, FileNotFoundError):
            taken = True
        if taken:
            raise InputError(f"{output}: another run is writing it; wait for that run, or name another output")
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, resumable: bool = False) -> Iterator[int]:
    """A descriptor of a locked file that takes the place of `path` once the block has finished.

    It starts empty and goes after a failure, unless it is `resumable`.
    """
    with locked(partial := partial_of(path), path) as descriptor:
        try:
            if not resumable:
                os.ftruncate(descriptor, 0)
            yield descriptor
            os.fsync(descriptor)
        except BaseException:
            if not resumable:
                partial.unlink()
            raise
        partial.replace(path)


def _files_of(path: Path) -> list[Path]:
    return [one for one in path.rglob("*") if not one.is_dir()] if path.is_dir() else [path]


def sync(path: Path) -> None:
    """A file, or the files of a folder."""
    for one in _files_of(path):
        with one.open("rb") as file:
            os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def check_space(path: Path, size: int, begun: Iterable[Path] = ()) -> None:
    """What `path`'s unfinished file and the `begun` ones hold already is part of the size."""
    size -= sum(
        512 * one.stat().st_blocks for own in (partial_of(path), *begun) if own.exists() for one in _files_of(own)
    )
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise TensorRollError(
            f"{path}: it needs {size:,} more bytes, and the disk has {free:,} free; free some space and run again"
        )


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data).cast("B")
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as descriptor:
        write_at(descriptor, data, 0)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorroll").expanduser()


def write_for_all(path: Path, data: bytes) -> None:
    """To a cache, where other processes may write the same. Nothing is lost if it cannot be written."""
    with suppress(OSError, InputError):
        write_whole(path, data)
