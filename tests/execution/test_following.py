import hashlib
import os

import pytest
from waiting import wait_until

from tensorroll_cli.execution import trailing_hasher as following
from tensorroll_cli.execution.pieces import Piece
from tensorroll_cli.execution.trailing_hasher import TrailingHasher

PIECES = [Piece(0, range(1), file, (range(start, start + 30),)) for file in (0, 1) for start in (10, 40, 70)]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_READ_BYTES", 8)
    for name in "ab":
        (tmp_path / name).write_bytes(b"h" * 10 + bytes(90))
    return [(tmp_path / name, 100) for name in "ab"]


def test_it_keeps_up_with_the_pieces_and_never_passes_one(files, monkeypatch):
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: read.append(given[2]) or pread(*given))
    with TrailingHasher(files, PIECES) as follower:
        for number, reached in ((2, 0), (4, 0), (0, 32), (1, 0), (5, 0), (3, 96)):
            with files[PIECES[number].file][0].open("r+b") as file:
                file.seek(PIECES[number].spans[0].start)
                file.write(bytes([number + 1]) * 30)
            follower.written(PIECES[number])
            wait_until(lambda reached=reached: read and read[-1] == reached)
        assert follower.digests() == [hashlib.sha256(path.read_bytes()).digest() for path, _ in files]


def test_a_flush_that_fails_is_an_error(files, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with TrailingHasher(files, []) as follower, pytest.raises(OSError, match="No space"):
        follower.digests()
