"""What this host can do, found by doing it."""

import os
import platform
import shutil
from collections.abc import Sequence
from importlib import metadata
from typing import Literal

import numpy as np

from .. import __version__, _native
from ..backends import BACKENDS, backend_name, open_backend
from ..backends.cpu import CpuBackend
from ..backends.protocol import Backend
from ..calibration import require_extra
from ..documents import Document
from ..errors import TensorRollError
from ..formats import FORMATS
from ..parallel import usable_cores

_PACKAGES = ("numpy", "gguf", "huggingface_hub", "pydantic", "sentencepiece")


class Probe(Document):
    name: str
    ok: bool
    detail: str
    """What was done or, if it failed, why, and the remedy."""


class Report(Document):
    report_version: Literal[1] = 1
    versions: dict[str, str]
    platform: str
    instruction_sets: tuple[str, ...]
    cores: int
    memory_bytes: int
    backends: tuple[Probe, ...]
    tools: tuple[Probe, ...]
    unmet: tuple[str, ...]
    """The back ends that were required and do not work."""


def _encode_blocks(backend: Backend) -> Probe:
    """Its bytes must be those of the scalar kernels, and decode to something near the input."""
    values, reference = np.sin(np.arange(3 * 256, dtype=np.float32) ** 2).reshape(3, 256), CpuBackend("plain")
    for format in FORMATS.values():
        blocks = backend.encode(values, format).blocks
        error = np.mean((backend.decode(blocks, format) - values) ** 2) / np.mean(values**2)
        if not (
            np.array_equal(blocks, reference.encode(values, format).blocks) and error < 8 * 4 ** -min(format.bits, 9)
        ):
            detail = (
                f"its {format.name} blocks are wrong on {backend.device}; reinstall, without flags like -ffast-math"
            )
            return Probe(name=backend.name, ok=False, detail=detail)
    return Probe(name=backend.name, ok=True, detail=f"encoded and decoded {len(FORMATS)} formats on {backend.device}")


def _probe(name: str) -> Probe:
    try:
        return _encode_blocks(open_backend(name))
    except TensorRollError as error:
        return Probe(name=name, ok=False, detail=str(error))


def _calibration() -> Probe:
    try:
        require_extra()
    except TensorRollError as error:
        return Probe(name="calibrate", ok=False, detail=str(error))
    versions = " and ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return Probe(name="calibrate", ok=True, detail=f"{versions} are installed")


def _llama_cpp() -> Probe:
    found = shutil.which("llama-completion") or shutil.which("llama-cli")
    missing = "not on PATH; it is needed only to run the files: conda install -c conda-forge llama.cpp"
    return Probe(name="llama.cpp", ok=bool(found), detail=f"found at {found}" if found else missing)


def examine(required: Sequence[str]) -> Report:
    wanted = [backend_name(name) for name in required]
    backends = tuple(_probe(name) for name in BACKENDS)
    return Report(
        versions={"tensorroll": __version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in _PACKAGES},
        platform=platform.platform(),
        instruction_sets=tuple(_native.instruction_sets()),
        cores=usable_cores(),
        memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        backends=backends,
        tools=(_calibration(), _llama_cpp()),
        unmet=tuple(probe.name for probe in backends if probe.name in wanted and not probe.ok),
    )
