"""The back ends, each imported when it is first asked for."""

from importlib import import_module

from ..errors import InputError, UnavailableError, nearest
from .protocol import Backend

# Name to "module:class". The names without one are reserved: asking for them is not a usage error.
BACKENDS = {"cpu": "cpu:CpuBackend", "cuda": None, "cudaq": None, "qsharp": None}


def backend_name(text: str) -> str:
    """Spelt as in BACKENDS, with `auto` settled."""
    name = text.strip().lower().replace("cuda-q", "cudaq")
    if name == "auto":
        return "cpu"
    if name not in BACKENDS:
        raise InputError(f"unknown back end {text!r}; {nearest(name, ['auto', *BACKENDS])}")
    return name


def implementation(name: str) -> str:
    if found := BACKENDS[backend_name(name)]:
        return found
    raise UnavailableError(f"this release has no {name} back end; use --backend cpu")


def open_backend(name: str) -> Backend:
    module, _, kind = implementation(name).partition(":")
    backend: Backend = getattr(import_module(f".{module}", __name__), kind)()
    return backend
