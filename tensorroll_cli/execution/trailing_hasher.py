"""Hashes and flushes files on other threads, close behind the pieces that are being written into them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from threading import Condition, Thread
from typing import Self

from .pieces import Piece

_READ_BYTES, _FLUSH_BYTES = 1 << 20, 64 << 20


class TrailingHasher:
    """Whatever lies outside the pieces must be in the files already."""

    def __init__(self, files: Sequence[tuple[Path, int]], pieces: Iterable[Piece]) -> None:
        """Each file with its size, and the pieces that are still to be written."""
        self._files = files
        self._changed = Condition()
        self._stopped = False
        self._awaited = sorted(((piece.file, span.start) for piece in pieces for span in piece.spans), reverse=True)
        self._written: set[tuple[int, int]] = set()
        self._digests = [hashlib.sha256() for _ in files]
        self._failures: list[OSError] = []
        steps = (self._hash, _READ_BYTES), (self._flush, _FLUSH_BYTES)
        self._threads = [Thread(target=self._follow, args=step, daemon=True) for step in steps]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def written(self, piece: Piece) -> None:
        with self._changed:
            self._written.update((piece.file, span.start) for span in piece.spans)
            while self._awaited and self._awaited[-1] in self._written:
                self._awaited.pop()
            self._changed.notify_all()

    def digests(self) -> list[bytes]:
        """Once every piece is written."""
        for thread in self._threads:
            while thread.is_alive():  # A signal may go to another thread, and then wakes no one.
                thread.join(0.2)
        if self._failures:
            raise self._failures[0]
        return [digest.digest() for digest in self._digests]

    def _follow(self, step: Callable[[int, int, range], None], length: int) -> None:
        try:
            for index, (path, size) in enumerate(self._files):
                with path.open("rb", buffering=0) as file:
                    for start in range(0, size, length):
                        stop = min(start + length, size)
                        if not self._reaches(index, stop):
                            return
                        step(index, file.fileno(), range(start, stop))
        except OSError as error:
            self._failures.append(error)

    def _reaches(self, index: int, offset: int) -> bool:
        """Waits until that file is whole up to there, or the run has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or not self._awaited or self._awaited[-1] >= (index, offset))
            return not self._stopped

    def _hash(self, index: int, descriptor: int, span: range) -> None:
        self._digests[index].update(os.pread(descriptor, len(span), span.start))

    def _flush(self, index: int, descriptor: int, span: range) -> None:
        os.fsync(descriptor)
