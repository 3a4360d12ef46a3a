"""Whether a GPU would finish some work sooner than the processor, by a short trial of each kind that is then kept."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import xxhash
from pydantic import PositiveFloat

from .. import __version__
from ..formats import FORMATS
from ..formats.codebook import CodebookFormat
from ..formats.codebook.levels import trellis_levels
from ..formats.hessian import Floats, factorize
from ..formats.kernels import RUN
from ..runtime.documents import Document
from ..runtime.errors import InputError
from ..runtime.files import cache_folder, write_for_all
from ..runtime.parallel import usable_cores
from .cpu import CpuBackend
from .protocol import Backend, Kind, Work

_COLUMNS, _MOST_ROWS, _PRODUCT_ROWS = 1024, 1 << 13, 64
_LONG_ENOUGH_SECONDS = 0.1
_WORTH_IT = 0.9


class Speeds(Document):
    """In units of work a second, with every core feeding the back end."""

    cpu: PositiveFloat
    cuda: PositiveFloat
    opening_seconds: float = 0
    """Of a new process that finds the kernels compiled."""


def _trial(kind: Kind, backend: Backend, values: Floats) -> tuple[Callable[[], object], int]:
    """A call, and the work that it does."""
    format, code = FORMATS["Q4_K"], CodebookFormat("TCQ", 4, "channel")
    match kind:
        case "rounding":
            return partial(backend.encode, values, format), values.size
        case "feedback":
            return partial(
                backend.encode, values, format, factorize(np.eye(_COLUMNS, dtype=np.float32) + 1, 0.1)
            ), values.size
        case "decoding":
            return partial(
                backend.decode, np.zeros((len(values), format.bytes_of((_COLUMNS,))), np.uint8), format
            ), values.size
        case "container":
            return partial(
                backend.encode_runs, values.reshape(-1, RUN), trellis_levels(code.level_count), code
            ), values.size
        case "products":
            return partial(backend.multiply, values[:_PRODUCT_ROWS], values.T), len(
                values[:_PRODUCT_ROWS]
            ) * values.size


def _speed(kind: Kind, backend: Backend) -> float:
    """The matrix grows until it takes long enough to time. The first call compiles, and is not timed."""
    cores, rows, pattern = usable_cores(), 2, np.sin(np.arange(16 * _COLUMNS, dtype=np.float32) ** 2)
    _trial(kind, backend, np.resize(pattern, (1, _COLUMNS)))[0]()
    with ThreadPoolExecutor(cores) as pool:
        while True:
            call, work = _trial(kind, backend, np.resize(pattern, (rows, _COLUMNS)))
            seconds = []
            for _ in range(2):  # The first also grows the buffers.
                started = time.perf_counter()
                for future in [pool.submit(call) for _ in range(cores)]:
                    future.result()
                seconds.append(time.perf_counter() - started)
            if min(seconds) > _LONG_ENOUGH_SECONDS or (rows := 4 * rows) > _MOST_ROWS:
                return cores * work / min(seconds)


def measure(kinds: Iterable[Kind], cuda: Backend) -> dict[Kind, Speeds]:
    return {kind: Speeds(cpu=_speed(kind, CpuBackend()), cuda=_speed(kind, cuda)) for kind in kinds}


def _path(kind: Kind) -> Path:
    """Hosts may share a home folder. The cards are told apart without starting their driver, which takes seconds."""
    facts = [__version__, platform.node(), usable_cores(), CpuBackend().device, os.environ.get("CUDA_VISIBLE_DEVICES")]
    with suppress(OSError):
        driver = Path("/proc/driver/nvidia")
        facts += [path.read_text() for path in (driver / "version", *sorted(driver.glob("gpus/*/information")))]
    return cache_folder() / f"{kind}-{xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())}.json"


def known(kinds: Iterable[Kind]) -> dict[Kind, Speeds]:
    found = {}
    for kind in kinds:
        with suppress(InputError):
            found[kind] = Speeds.read(_path(kind))
    return found


def remember(speeds: dict[Kind, Speeds]) -> None:
    for kind, one in speeds.items():
        write_for_all(_path(kind), one.as_bytes())


def cuda_is_faster(work: Work, speeds: dict[Kind, Speeds], threads: int | None) -> bool:
    """The GPU is opened twice: by the probe, and for the work."""
    share = min((threads or usable_cores()) / usable_cores(), 1)
    opening = 2 * min(speeds[kind].opening_seconds for kind in work)
    on_cpu = sum(amount / (speeds[kind].cpu * share) for kind, amount in work.items())
    return opening + sum(amount / speeds[kind].cuda for kind, amount in work.items()) < _WORTH_IT * on_cpu
