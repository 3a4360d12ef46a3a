"""Whether a GPU would finish some work sooner than the processor, by a short trial of each kind that is then kept."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import xxhash
from pydantic import PositiveFloat

from .. import __version__
from ..formats import FORMATS
from ..formats.arrays import Floats
from ..formats.hessian import Factor, factorize
from ..runtime.documents import Document
from ..runtime.errors import InputError
from ..runtime.files import cache_folder, write_to_cache
from ..runtime.parallel import usable_cores
from .cpu import CpuBackend
from .protocol import SAMPLE_FORMATS, Backend, Kind, Work

_COLUMNS, _MOST_ROWS, _FEW_ROWS = 1024, 4096, 64
_GPU_CALLERS = 8
_LONG_ENOUGH_SECONDS = 0.1
_WORTH_IT = 0.9


class Speeds(Document):
    """In units of work a second."""

    cpu: PositiveFloat
    cuda: PositiveFloat
    opening_seconds: float = 0
    """Of a new process that finds the kernels compiled."""


def _trial(kind: Kind, backend: Backend, values: Floats) -> tuple[Callable[[], object], int]:
    """A call, and how many times over it works on the values."""
    format = FORMATS["Q4_K"]
    match kind:
        case "rounding":
            return partial(backend.encode, values, format), 1
        case "feedback":
            return partial(backend.encode, values, format, _factor()), 1
        case "samples":
            return partial(backend.losses, values, [format] * SAMPLE_FORMATS, _factor()), SAMPLE_FORMATS
        case "decoding":
            blocks = np.zeros((len(values), format.bytes_of((_COLUMNS,))), np.uint8)
            return partial(backend.decode, blocks, format), 1
        case "products":
            activations = values[:_FEW_ROWS]
            return partial(backend.multiply, activations, values.T), len(activations)


@cache
def _factor() -> Factor | None:
    return factorize(np.eye(_COLUMNS, dtype=np.float32) + 1, 0.1)


def _speed(kind: Kind, backend: Backend, callers: int) -> float:
    """The matrix grows until it takes long enough to time, and growing gains little. The first call compiles."""
    rows = 1
    speed = 0.0
    pattern = np.sin(np.arange(16 * _COLUMNS, dtype=np.float32) ** 2)
    _trial(kind, backend, np.resize(pattern, (1, _COLUMNS)))[0]()
    with ThreadPoolExecutor(callers) as pool:
        while rows <= (_FEW_ROWS if kind == "samples" else _MOST_ROWS):
            call, times = _trial(kind, backend, np.resize(pattern, (rows, _COLUMNS)))
            seconds = []
            for _ in range(2):  # The first also grows the buffers.
                started = time.perf_counter()
                for future in [pool.submit(call) for _ in range(callers)]:
                    future.result()
                seconds.append(time.perf_counter() - started)
            before = speed
            speed = callers * times * rows * _COLUMNS / min(seconds)
            rows *= 4
            if min(seconds) > _LONG_ENOUGH_SECONDS * (1 if speed < 2 * before else 10):
                break
    return speed


def measure(kinds: Iterable[Kind], cuda: Backend) -> dict[Kind, Speeds]:
    cores = usable_cores()
    feeding = min(usable_cores(), _GPU_CALLERS)
    return {kind: Speeds(cpu=_speed(kind, CpuBackend(), cores), cuda=_speed(kind, cuda, feeding)) for kind in kinds}


def _path(kind: Kind) -> Path:
    """Hosts may share a home folder. The cards are told apart without starting their driver, which takes seconds."""
    facts = [__version__, platform.node(), usable_cores(), CpuBackend().device, os.environ.get("CUDA_VISIBLE_DEVICES")]
    with suppress(OSError):
        driver = Path("/proc/driver/nvidia")
        facts += [path.read_text() for path in (driver / "version", *sorted(driver.glob("gpus/*/information")))]
    return cache_folder() / f"{kind}-{xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())}.json"


def known(kinds: Iterable[Kind]) -> dict[Kind, Speeds]:
    kept = {}
    for kind in kinds:
        with suppress(InputError):
            kept[kind] = Speeds.read(_path(kind))
    return kept


def remember(speeds: dict[Kind, Speeds]) -> None:
    for kind, measured in speeds.items():
        write_to_cache(_path(kind), measured.as_bytes())


def cuda_is_faster(work: Work, speeds: dict[Kind, Speeds], threads: int | None) -> bool:
    """The GPU is opened twice: by the probe, and for the work."""
    share = min((threads or usable_cores()) / usable_cores(), 1)
    opening = 2 * min(speeds[kind].opening_seconds for kind in work)
    on_cpu = sum(amount / (speeds[kind].cpu * share) for kind, amount in work.items())
    return opening + sum(amount / speeds[kind].cuda for kind, amount in work.items()) < _WORTH_IT * on_cpu
