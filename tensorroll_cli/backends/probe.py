"""Finds out whether a back end works by using it, in a process of its own, which may crash or hang."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, cast

import numpy as np
from pydantic.json_schema import SkipJsonSchema

from ..formats import FORMATS
from ..formats.protocol import RowFormat
from ..runtime.documents import Document
from ..runtime.errors import InputError, TensorRollError, UnavailableError, describe_exit
from ..runtime.observer import warn
from . import backend_spec, open_backend, speeds
from .cpu import CpuBackend
from .protocol import Backend, Kind, Settings, Work
from .speeds import Speeds

_WORTH_A_TRIAL = 1 << 24
"""One core does less work than this in about the time that a GPU takes to start."""


class Probe(Document):
    name: str
    ok: bool
    detail: str
    """What was done or, if it failed, why, and the remedy."""
    causes: tuple[str, ...] = ()
    tried: Literal[False] | None = None
    """False where `ok` says only that it is installed."""
    speeds: SkipJsonSchema[dict[Kind, Speeds] | None] = None
    """Only for `auto`."""


def check_bytes(backend: Backend, formats: Sequence[RowFormat], remedy: str) -> None:
    """Its bytes must be those of the scalar kernels, and decode to something near the input."""
    values = np.sin(np.arange(3 * 256, dtype=np.float32) ** 2).reshape(3, 256)
    reference = CpuBackend("plain")
    for format in formats:
        blocks = backend.encode(values, format).blocks
        same = np.array_equal(blocks, reference.encode(values, format).blocks)
        bound = 8 * 4 ** -min(format.bits, 9) * np.mean(values**2)
        if not (same and np.mean((backend.decode(blocks, format) - values) ** 2) < bound):
            raise UnavailableError(f"{format.name} blocks are wrong on {backend.device}; {remedy}", "wrong-bytes")


def probe_here(name: str, settings: Settings, timed: Sequence[Kind] = ()) -> Probe:
    try:
        backend = open_backend(name, settings)  # Any back end but cpu checks itself as it opens.
        if name == "cpu":
            check_bytes(backend, list(FORMATS.values()), "reinstall, without flags like -ffast-math")
        measured = speeds.measure(timed, backend) or None
    except TensorRollError as error:
        causes = error.causes if isinstance(error, UnavailableError) else ("failed",)
        return Probe(name=name, ok=False, detail=str(error), causes=causes)
    if backend_spec(name).simulators:
        done = "ran a two-qubit circuit"
    elif name == "cpu":
        done = f"encoded and decoded {len(FORMATS)} formats"
    else:
        done = "compiled a kernel and wrote cpu's bytes"
    return Probe(name=name, ok=True, detail=f"{done} on {backend.device}", speeds=measured)


def _seconds() -> float:
    text = os.environ.get("TENSORROLL_PROBE_SECONDS", "120")
    try:
        return float(text)
    except ValueError as error:
        raise InputError(f"TENSORROLL_PROBE_SECONDS={text}: give a number of seconds") from error


def probe_apart(name: str, settings: Settings, timed: Sequence[Kind] = ()) -> Probe:
    seconds = _seconds()
    with TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        answer = Path(folder, "probe.json")
        # -P keeps the working folder off the path, where a folder named like a package would hide it.
        command = [sys.executable, "-P", "-m", __name__, name, str(answer), str(settings.device or 0)]
        command += [str(settings.simulator) if settings.simulator in backend_spec(name).simulators else "", *timed]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            detail = f"its probe gave no answer in {seconds:g} s; check the device, or raise TENSORROLL_PROBE_SECONDS"
            return Probe(name=name, ok=False, detail=detail, causes=("hung",))
        finally:
            # Never waited for without limit: a process stuck inside a driver outlives SIGKILL.
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGKILL)
                child.wait(1)
        if status == 0 and answer.exists():
            return Probe.read(answer)
        detail = f"its probe crashed ({describe_exit(status, log)}); reinstall its driver and its Python package"
    return Probe(name=name, ok=False, detail=detail, causes=("crashed",))


def _usable(probe: Probe) -> bool:
    """A host without a GPU is normal. One whose GPU cannot be used is worth a warning."""
    if not probe.ok and not {"no-driver", "no-device"} & set(probe.causes):
        warn(f"using cpu, because cuda does not work: {probe.detail}")
    return probe.ok


@cache
def _cuda_works() -> bool:
    return _usable(probe_apart("cuda", Settings()))


def cuda_pays(work: Work, threads: int | None) -> bool:
    """Where the kept speeds favour cpu, the GPU is not even started."""
    kept = speeds.known(work)
    if unknown := [kind for kind in work if kind not in kept]:
        if sum(work.values()) < _WORTH_A_TRIAL:
            return False
        if not _cuda_works():
            return False
        trial = probe_apart("cuda", Settings(), unknown)
        if not _usable(trial):
            return False
        started = time.perf_counter()
        probe_apart("cuda", Settings())
        opening = {"opening_seconds": time.perf_counter() - started}
        measured = {kind: timed.model_copy(update=opening) for kind, timed in (trial.speeds or {}).items()}
        speeds.remember(measured)
        kept |= measured
    return speeds.cuda_is_faster(work, kept, threads) and _cuda_works()


def _end_if_abandoned() -> None:
    """A caller that was killed cannot stop a probe that hangs. The alarm rings after a live caller would have."""
    day = 24 * 60 * 60
    signal.alarm(int(min(day, _seconds())) + 5)


if __name__ == "__main__":
    _end_if_abandoned()
    name, answer, number, simulator, *timed = sys.argv[1:]
    probe_here(name, Settings(int(number), simulator or None), cast(list[Kind], timed)).write(answer)
