"""What runs on a cluster's worker."""

import os
import pickle
import platform
import signal
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from threading import Lock
from typing import Any

import xxhash

from .. import __version__
from ..errors import InputError, UnavailableError
from ..memory import Gate, Memory, Need

LOCAL_SETTINGS = {"distributed.worker.profile.enabled": False}
"""Its profiler takes a tenth of a core."""


@dataclass(frozen=True)
class Terms:
    """What a worker must agree with the command on."""

    versions: dict[str, str]
    inputs: dict[Path, str]
    marks: dict[Path, str]
    """Files just written where the outputs go, and their text."""
    cap: int | None


def dask_setup(worker: object) -> None:
    """For local workers. Ctrl-C reaches them too, and it is the command's to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def versions() -> dict[str, str]:
    code = xxhash.xxh32()
    for path in sorted(Path(__file__).parents[1].glob("**/*.py")):
        code.update(b"" if "sources" in path.parts[-3:] else path.read_bytes())
    return {
        "tensorroll": f"{__version__} (build {code.hexdigest()})",
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{name: metadata.version(name) for name in ("numpy", "pydantic", "distributed")},
    }


def looks(paths: Iterable[Path]) -> dict[Path, str]:
    return {path: f"{path.stat().st_size} {int(path.stat().st_mtime)}" for path in paths if path.exists()}


def check(terms: Terms) -> None:
    for name, version in versions().items():
        if version != terms.versions.get(name):
            raise UnavailableError(f"it has {name} {version}, not {terms.versions.get(name)}; install the same on both")
    seen, remedy = looks(terms.inputs), "mount one file system at the same path on every host"
    for path, look in terms.inputs.items():
        if seen.get(path) != look:
            raise InputError(f"{path} is {'another file' if path in seen else 'not'} there; {remedy}")
    for path, text in terms.marks.items():
        if not (os.access(path, os.R_OK | os.W_OK) and path.read_text() == text):
            raise InputError(f"it cannot write to the {path.parents[1]} that the command sees; {remedy}")


def require(terms: Terms, need: Need) -> None:
    Memory(terms.cap).require(need)


@dataclass(frozen=True)
class _Unpacked:
    work: Callable[[Any], object]
    gate: Gate


_unpacked: dict[str, _Unpacked] = {}
_turn = Lock()


def serve(name: str, packed: bytes, task: bytes) -> list[object]:
    from distributed import get_worker

    jobs, need = pickle.loads(task)
    need = Need(need.bytes, need.what)
    with _turn:
        if name not in _unpacked:
            _unpacked.clear()
            terms, work = pickle.loads(zlib.decompress(packed))
            check(terms)  # It may have joined since the others were checked.
            _unpacked[name] = _Unpacked(work, Gate(Memory(terms.cap).room(need, get_worker().state.nthreads)))
        (found := _unpacked[name]).gate.enter(need)
    try:
        return list(map(found.work, jobs))
    finally:
        found.gate.leave(need)
