"""The back ends, each imported when it is first asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from ..formats.protocol import RowFormat
from ..runtime.errors import InputError, UnavailableError, nearest
from .circuits.toolchain import Toolchain
from .cuda import sources as cuda_sources
from .protocol import Backend, Settings, Work


@dataclass(frozen=True)
class BackendSpec:
    """What is known of a back end without its toolchain."""

    module: str
    """It has `open_backend(settings)`."""
    ops: tuple[str, ...] = ()
    """The ops that are placed on it; the others run on cpu."""
    gemm_tile: int = 1
    source: Callable[[str, RowFormat | None], tuple[str, str]] | None = None
    """From a kernel and a format to the name and text of its source file."""
    check_source: Callable[[str], str] | None = None
    """Tries to compile such a text, and says how it went."""
    simulators: tuple[str, ...] = ()
    """The default first. The ops that run gates are placed on such a back end, and its module has a `TOOLCHAIN`."""


BACKENDS = {
    "cpu": BackendSpec("cpu"),
    "cuda": BackendSpec(
        "cuda.backend",
        ("QUANTIZE", "GEMM", "ROTATE", "ENTANGLE", "MEASURE", "RECONSTRUCT"),
        cuda_sources.GEMM_TILE,
        cuda_sources.source_for,
        cuda_sources.check,
    ),
    # CUDA-Q's other targets hold no state vector, or are services, to which nothing is ever sent.
    "cudaq": BackendSpec("circuits.cudaq", simulators=("qpp-cpu", "nvidia", "nvidia-fp64")),
    "qsharp": BackendSpec("circuits.qsharp", simulators=("sparse",)),
}


def backend_name(text: str) -> str:
    """Spelt as in BACKENDS, or `auto`."""
    name = text.strip().lower().replace("cuda-q", "cudaq")
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"unknown back end {text!r}; {nearest(name, ['auto', *BACKENDS])}")
    return name


def owner_of(simulator: str) -> str:
    owners = {simulator: name for name, spec in BACKENDS.items() for simulator in spec.simulators}
    if simulator not in owners:
        raise InputError(
            f"--simulator {simulator}: only these local state-vector simulators are used: {', '.join(owners)}"
        )
    return owners[simulator]


def weighs_work(text: str, settings: Settings) -> bool:
    """Whether the choice depends on the work, which is only when there may be a GPU to choose."""
    return (
        backend_name(text) == "auto"
        and not settings.simulator
        and settings.device is None
        and bool(find_spec("pycuda"))
    )


def settled(text: str, settings: Settings, work: Work | None = None) -> str:
    """The back end to use. `auto` goes by a named simulator or device; else it is cuda if that is faster, else cpu."""
    if work and weighs_work(text, settings):
        from .probe import cuda_pays

        return "cuda" if cuda_pays(work, settings.threads) else "cpu"
    name = backend_name(text)
    if name != "auto":
        return name
    if settings.simulator:
        return owner_of(settings.simulator)
    return "cpu" if settings.device is None else "cuda"


def backend_spec(name: str) -> BackendSpec:
    if spec := BACKENDS.get(name):
        return spec
    raise UnavailableError(f"this release has no {name} back end; use --backend cpu")


def toolchain_of(name: str) -> type[Toolchain]:
    toolchain: type[Toolchain] = import_module(f".{backend_spec(name).module}", __name__).TOOLCHAIN
    return toolchain


def open_backend(name: str, settings: Settings) -> Backend:
    backend: Backend = import_module(f".{backend_spec(name).module}", __name__).open_backend(settings)
    return backend
