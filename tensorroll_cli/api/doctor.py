"""What this host can do, found by doing it."""

import os
import platform
import shutil
from collections.abc import Sequence
from importlib import metadata
from typing import Literal

from .. import __version__, _native
from ..backends import BACKENDS, backend_name, toolchain_of
from ..backends.probe import Probe, probe_apart, probe_here
from ..backends.protocol import Settings
from ..calibration import require_extra
from ..runtime.documents import OutputDocument
from ..runtime.errors import TensorRollError
from ..runtime.parallel import usable_cores

_PACKAGES = ("numpy", "gguf", "huggingface_hub", "pydantic", "sentencepiece")


class Report(OutputDocument):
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


def _probe(name: str, settings: Settings, required: bool) -> Probe:
    simulators = BACKENDS[name].simulators
    harmless = name == "cpu" or (simulators and not toolchain_of(name).installed())
    if simulators and not (harmless or required or settings.simulator in simulators):
        return Probe(name=name, ok=True, tried=False, detail=f"--require {name} runs a circuit on it")
    return probe_here(name, settings) if harmless else probe_apart(name, settings)


def _calibration() -> Probe:
    try:
        require_extra()
    except TensorRollError as error:
        return Probe(name="calibrate", ok=False, detail=str(error))
    versions = " and ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    return Probe(name="calibrate", ok=True, detail=f"{versions} are installed")


def _llama_cpp() -> Probe:
    program = shutil.which("llama-completion") or shutil.which("llama-cli")
    missing = "not on PATH; it is needed only to run the files: conda install -c conda-forge llama.cpp"
    return Probe(name="llama.cpp", ok=bool(program), detail=f"found at {program}" if program else missing)


def examine(required: Sequence[str], settings: Settings) -> Report:
    wanted = [backend_name(name).replace("auto", "cpu") for name in required]
    backends = tuple(_probe(name, settings, name in wanted) for name in BACKENDS)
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
