"""What runs on a cluster's worker."""

import os
import pickle
import platform
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from threading import Lock
from typing import Any

import xxhash
from threadpoolctl import threadpool_limits

from .. import __version__
from ..runtime.errors import InputError, UnavailableError
from ..runtime.memory import Footprint, Gate, Memory

LOCAL_SETTINGS = {"distributed.worker.profile.enabled": False}
"""Its profiler takes a tenth of a core."""


@dataclass(frozen=True)
class Requirements:
    """What a worker must share with the command: the same code, the same inputs and the same output folder."""

    versions: dict[str, str]
    inputs: dict[Path, str]
    marks: dict[Path, str]
    """Files just written where the outputs go, and their text."""
    cap: int | None


def versions() -> dict[str, str]:
    code = xxhash.xxh32()
    for path in sorted(Path(__file__).parents[1].glob("**/*.py")):
        code.update(b"" if "kernel_sources" in path.parts[-3:] else path.read_bytes())
    return {
        "tensorroll": f"{__version__} (build {code.hexdigest()})",
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{name: metadata.version(name) for name in ("numpy", "pydantic", "distributed")},
    }


def file_states(paths: Iterable[Path]) -> dict[Path, str]:
    """Each file's size and time, by which two hosts can tell that they see the same one."""
    return {path: f"{path.stat().st_size} {int(path.stat().st_mtime)}" for path in paths if path.exists()}


def check(requirements: Requirements) -> None:
    for name, version in versions().items():
        if version != requirements.versions.get(name):
            raise UnavailableError(
                f"it has {name} {version}, not {requirements.versions.get(name)}; install the same on both"
            )
    seen = file_states(requirements.inputs)
    remedy = "mount one file system at the same path on every host"
    for path, state in requirements.inputs.items():
        if seen.get(path) != state:
            raise InputError(f"{path} is {'another file' if path in seen else 'not'} there; {remedy}")
    if unseen := _unseen(requirements.marks):
        raise InputError(f"it cannot write to the {unseen[0].parents[1]} that the command sees; {remedy}")


def _unseen(marks: dict[Path, str]) -> list[Path]:
    return [
        path for path, text in marks.items() if not (os.access(path, os.R_OK | os.W_OK) and path.read_text() == text)
    ]


def check_run_lives(marks: dict[Path, str]) -> None:
    """Dask cannot stop a task that has begun, and by now the output may be another run's."""
    if _unseen(marks):
        raise CancelledError


def require(requirements: Requirements, footprint: Footprint) -> None:
    Memory(requirements.cap).require(footprint)


@dataclass(frozen=True)
class _Unpacked:
    work: Callable[[Any], object]
    gate: Gate


_unpacked: dict[str, _Unpacked] = {}
_turn = Lock()


def serve(name: str, packed: bytes, task: bytes) -> list[object]:
    from distributed import get_worker

    jobs, footprint = pickle.loads(task)
    footprint = Footprint(footprint.bytes, footprint.what)
    with _turn:
        if name not in _unpacked:
            _unpacked.clear()
            requirements, work = pickle.loads(zlib.decompress(packed))
            check(requirements)  # It may have joined since the others were checked.
            threadpool_limits(1, "blas")  # As in the command, for the same bytes.
            room = Memory(requirements.cap, own_process=True).room(footprint, get_worker().state.nthreads)
            _unpacked[name] = _Unpacked(work, Gate(room))
        unpacked = _unpacked[name]
        unpacked.gate.enter(footprint)
    try:
        return list(map(unpacked.work, jobs))
    finally:
        unpacked.gate.leave(footprint)
