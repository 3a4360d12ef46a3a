"""The back ends, each imported when it is first asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from ..errors import InputError, UnavailableError, nearest
from .cuda import sources as cuda_sources
from .protocol import Backend, Settings


@dataclass(frozen=True)
class Kind:
    """What is known of a back end without its toolchain."""

    module: str
    """It has `open_backend(settings)`."""
    ops: tuple[str, ...] = ()
    """The ops that are placed on it; the others run on cpu."""
    gemm_tile: int = 1
    source: Callable[[str, str | None], tuple[str, str]] | None = None
    """From a kernel and a format to the name and text of its source file."""
    check_source: Callable[[str], str] | None = None
    """Tries to compile such a text, and says how it went."""


# The names without a Kind are reserved: asking for them is not a usage error.
BACKENDS = {
    "cpu": Kind("cpu"),
    "cuda": Kind(
        "cuda.backend",
        ("QUANTIZE", "GEMM", "ROTATE", "ENTANGLE", "MEASURE", "RECONSTRUCT"),
        cuda_sources.GEMM_TILE,
        cuda_sources.source,
        cuda_sources.check,
    ),
    "cudaq": None,
    "qsharp": None,
}


def backend_name(text: str) -> str:
    """Spelt as in BACKENDS, or `auto`."""
    name = text.strip().lower().replace("cuda-q", "cudaq")
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"unknown back end {text!r}; {nearest(name, ['auto', *BACKENDS])}")
    return name


def settled(text: str, settings: Settings) -> str:
    """`auto` is cuda where a device is named or its bytes prove right, else cpu."""
    if (name := backend_name(text)) != "auto":
        return name
    if settings.device is not None:
        return "cuda"
    if find_spec("pycuda") is None:
        return "cpu"
    from .probe import cuda_works

    return "cuda" if cuda_works() else "cpu"


def kind_of(name: str) -> Kind:
    if found := BACKENDS.get(name):
        return found
    raise UnavailableError(f"this release has no {name} back end; use --backend cpu")


def open_backend(name: str, settings: Settings) -> Backend:
    backend: Backend = import_module(f".{kind_of(name).module}", __name__).open_backend(settings)
    return backend
