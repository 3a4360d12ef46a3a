"""The one rule for what an output may replace: an empty file, or what we wrote and nobody has changed since.

--force lifts that rule. Nothing lets an output take the place of an input.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from .errors import InputError, OccupiedError, some
from .files import is_mount_point, journal_path, partial_of, scratch_of, stamp

_SEAL_DIGITS = 16


class Claim:
    """Guards the paths of one output. Check it before the work, and again just before anything is replaced."""

    def __init__(self, is_as_written: Callable[[Path], bool], force: bool) -> None:
        """`is_as_written` says whether a file is ours and unchanged. Its yes holds until the file changes."""
        self._is_as_written, self._force = is_as_written, force
        self._accepted: set[tuple[Path, str]] = set()

    def check(self, paths: Iterable[Path]) -> None:
        if self._force:
            return
        if occupied := [path for path in paths if not self._may_replace(path)]:
            first, *others = occupied
            likewise = f" (and so for {some(path.name for path in others)})" if others else ""
            raise OccupiedError(
                f"{first}: tensorroll did not write it, or it has changed since{likewise}; "
                "move it away, give another output, or give --force to replace it"
            )

    def _may_replace(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        state = path, stamp(path)
        with suppress(OSError):
            if state in self._accepted or (path.is_file() and (not path.stat().st_size or self._is_as_written(path))):
                self._accepted.add(state)
        return state in self._accepted


@dataclass(frozen=True)
class Seal:
    """An ending for a text file that holds a checksum of all before it, and so shows whether it has been edited."""

    ending: bytes
    """`%s` stands for the checksum."""

    def _ending_for(self, body: bytes) -> bytes:
        return self.ending % hashlib.sha256(body).hexdigest()[:_SEAL_DIGITS].encode()

    def closed(self, body: bytes) -> bytes:
        return body + self._ending_for(body)

    def is_intact(self, path: Path) -> bool:
        body_bytes = path.stat().st_size - len(self._ending_for(b""))
        with path.open("rb") as file:
            file.seek(max(body_bytes, 0))
            ending = file.read()
            if not ending.startswith(self.ending.partition(b"%s")[0]):  # So that a stranger's file is never read whole.
                return False
            file.seek(0)
            return ending == self._ending_for(file.read(body_bytes))


MARKUP_SEAL = Seal(b"<!-- Once this file has been edited, tensorroll does not replace it. %s -->\n")


def check_file_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output must be a regular file, and this is not one; name another output")
    if is_mount_point(path):
        raise InputError(f"{path}: a file that is a mount point cannot be replaced; mount its folder instead")
    check_place(path, inputs)


def _is_a_stream(path: Path) -> bool:
    """When a stream is redirected to a file, /dev/stdout looks like any other link, and would be replaced."""
    with suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def check_place(path: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output, file or folder, that would be or hold an input, or that cannot be there at all."""
    if str(path) == "-" or _is_a_stream(path):
        raise InputError(f"{path}: the output cannot be a standard stream; name a file")
    if not next(parent for parent in path.absolute().parents if parent.exists()).is_dir():
        raise InputError(f"{path}: part of this path is a file, not a folder; name another output")
    taken = [place for place in (path, partial_of(path), journal_path(path), scratch_of(path)) if place.exists()]
    for written, source in product(taken, inputs):
        if source.exists() and written.samefile(source):
            raise InputError(f"{written}: the output is the input {source}; name another output")
        if any(place.is_relative_to(written.resolve()) for place in (source.resolve(), source.parent.resolve())):
            raise InputError(f"{written}: the output holds the input {source}; name another output")
