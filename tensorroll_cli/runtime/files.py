"""Outputs that appear whole or not at all, and the places of their unfinished work."""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

import psutil

from .errors import InputError, TensorRollError

HIDDEN = ".tensorroll"
"""How the names of our unfinished work begin, where it has to lie within another's folder."""
_NO_ROOM = {
    errno.ENOSPC: "free some space on its disk",
    errno.EDQUOT: "free some space, or have the quota raised",
    errno.EFBIG: "raise the limit on a file's size (`ulimit -f`), or write to a file system that has none",
}


def stamp(path: Path) -> str:
    """Changes whenever the file does: its time of modification can be set back, but not its time of change."""
    try:
        status = path.stat()
    except OSError:
        return "absent"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def is_mount_point(path: Path) -> bool:
    """`Path.is_mount` goes by the device, and so misses a bind mount."""
    if not path.exists() or path.is_symlink():
        return False
    return path.is_mount() or str(path.resolve()) in (mount.mountpoint for mount in psutil.disk_partitions(all=True))


def is_fixed_folder(path: Path) -> bool:
    """Whether nothing can be made beside it and then renamed into it, as with a container's volume."""
    return path.is_dir() and (is_mount_point(path) or not os.access(path.parent, os.W_OK))


def work_place(output: Path, suffix: str) -> Path:
    """A path for unfinished work, on the output's own file system."""
    return output / f"{HIDDEN}{suffix}" if is_fixed_folder(output) else beside(output, suffix)


def partial_of(output: Path) -> Path:
    return work_place(output, ".partial")


def journal_path(output: Path) -> Path:
    return work_place(output, ".journal")


def scratch_of(output: Path) -> Path:
    """The folder for what is needed until the output is finished."""
    return work_place(output, ".journal.d")


def file_named(text: str | Path) -> Path:
    """The path of an output file. It takes the text, since a Path would lose a final slash."""
    if str(text).endswith("/"):
        raise InputError(f"{text}: the output is one file, and this names a folder; add the file's name")
    return Path(text)


def explained(error: OSError, path: Path | str) -> TensorRollError:
    """`path` is what was being written, for an error that names no file."""
    remedy = _NO_ROOM.get(error.errno or 0, "check the path")
    return TensorRollError(f"{error.filename or path}: {error.strerror or error}; {remedy}, and run again")


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """Adds the path to the error of a write that finds no room, which does not name its file."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise explained(error, path) from error
        raise


@contextmanager
def locked(path: Path, output: Path) -> Iterator[int]:
    """Opens and locks `path`, so that no other run writes `output` meanwhile. Gives its descriptor."""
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
    partial = partial_of(path)
    with naming_a_full_disk(path), locked(partial, path) as descriptor:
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
    return [file for file in path.rglob("*") if not file.is_dir()] if path.is_dir() else [path]


def sync(path: Path) -> None:
    """Flushes a file, or the files of a folder, to the disk."""
    for file_path in _files_of(path):
        with file_path.open("rb") as file:
            os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def bytes_taken(paths: Iterable[Path]) -> int:
    """The space on the disk that these files and folders take. Those that are missing take none."""
    return sum(512 * file.lstat().st_blocks for path in paths if path.exists() for file in _files_of(path))


def check_space(path: Path, size: int, begun: Iterable[Path] = ()) -> None:
    """Fails unless the disk has room for `size` bytes, less what the unfinished file and those in `begun` hold."""
    partial = partial_of(path).absolute()
    size -= bytes_taken([partial, *begun])
    free = shutil.disk_usage(next(filter(Path.exists, partial.parents))).free
    if free < size:
        raise TensorRollError(
            f"{path}: it needs {size:,} more bytes, and the disk has {free:,} free; free some space and run again"
        )


@contextmanager
def _locked_folder(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def remove_abandoned_scratch(parent: Path) -> None:
    """Removes the temporary folders of runs that were killed. One that is in use is locked, or still empty."""
    for folder in parent.glob(f"{HIDDEN}-{'[a-z0-9_]' * 8}"):
        with suppress(OSError):
            if any(folder.iterdir()):
                with _locked_folder(folder):
                    shutil.rmtree(folder)


@contextmanager
def temporary_folder(parent: Path | None) -> Iterator[Path]:
    """In `parent`, or else in the system's. If the run is killed, the next one that makes one there removes it."""
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(mkdtemp(prefix=f"{HIDDEN}-", dir=parent))
    with _locked_folder(folder):
        remove_abandoned_scratch(folder.parent)
        try:
            yield folder
        finally:
            remove(folder)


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


def write_to_cache(path: Path, data: bytes) -> None:
    """Writes an entry of a cache. A failure is ignored, as when another process is writing the same entry."""
    with suppress(OSError, TensorRollError):
        write_whole(path, data)
