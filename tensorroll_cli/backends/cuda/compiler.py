"""Compiles kernels with NVRTC, a library that PyPI has, and keeps the cubins."""

import ctypes
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import xxhash

from ...runtime.errors import UnavailableError
from ...runtime.files import cache_folder, write_to_cache
from . import sources

PACKAGES = {13: "nvidia-cuda-nvrtc", 12: "nvidia-cuda-nvrtc-cu12"}
_TEGRA = {53, 62, 72, 87, 88, 101, 110}
"""Their cubins run on no other card."""
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_HEADERS = {
    "math.h": "",
    "string.h": "",
    "stdint.h": "".join(
        f"using int{bits}_t = signed {name}; using uint{bits}_t = unsigned {name};" for bits, name in _INTEGERS.items()
    ),
}
"""NVRTC has no standard headers, but has their functions built in."""


def _libraries() -> dict[int, str]:
    """By major version: one from PyPI, else the name under which the system may have it."""
    spec = find_spec("nvidia")
    folders = (spec.submodule_search_locations or ()) if spec else ()
    libraries = {major: f"libnvrtc.so.{major}" for major in PACKAGES}
    for path in sorted(path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.*")):
        if major := re.fullmatch(r"libnvrtc\.so\.(\d+)", path.name):
            libraries[int(major[1])] = str(path)
    return libraries


def _strings(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


class Compiler:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._nvrtc = library
        major = ctypes.c_int()
        minor = ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.major = major.value
        self.name = f"NVRTC {major.value}.{minor.value}"

    @classmethod
    def find(cls, driver_major: int = max(PACKAGES)) -> "Compiler | None":
        """The newest that the driver runs or, failing that, any."""
        libraries = _libraries()
        for major in sorted(libraries, key=lambda major: (major > driver_major, -major)):
            with suppress(OSError):
                # It asks for these by name alone, and a folder from PyPI is on no search path.
                for builtins in (
                    Path(libraries[major]).parent.glob("libnvrtc-builtins.so.*") if "/" in libraries[major] else ()
                ):
                    ctypes.CDLL(str(builtins))
                return cls(ctypes.CDLL(libraries[major]))
        return None

    def architecture(self, card: str, capability: tuple[int, int], driver_version: int) -> str:
        """A cubin runs on any driver of its compiler's major version, and on later cards of its major capability."""
        major = driver_version // 1000
        if self.major > major:
            package = f", or run pip install {PACKAGES[major]}" if major in PACKAGES else ""
            raise UnavailableError(
                f"{self.name} is too new for the driver, which runs CUDA {major}.{driver_version % 1000 // 10}; "
                f"upgrade the driver{package}",
                "toolkit-too-new",
            )
        count = ctypes.c_int()
        self._nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._nvrtc.nvrtcGetSupportedArchs(known)
        wanted = 10 * capability[0] + capability[1]
        earlier = range(10 * capability[0], wanted)
        if usable := [number for number in known if number == wanted or (number in earlier and number not in _TEGRA)]:
            return f"sm_{max(usable)}"
        if wanted < min(known):
            remedy = f"install {PACKAGES[min(PACKAGES)]} in its place"
            raise UnavailableError(f"{self.name} has dropped {card} (sm_{wanted}); {remedy}", "card-too-old")
        raise UnavailableError(f"{self.name} is too old for {card} (sm_{wanted}); upgrade it", "toolkit-too-old")

    def compile(self, name: str, text: str, architecture: str, *more: str) -> tuple[bytes, str]:
        """The cubin, and whatever the compiler had to say."""
        nvrtc, program = self._nvrtc, ctypes.c_void_p()
        headers = len(_HEADERS), _strings([*_HEADERS.values()]), _strings([*_HEADERS])
        options = [*sources.OPTIONS, "-default-device", f"-arch={architecture}", *more]

        def fetched(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
            return buffer.raw

        nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), name.encode(), *headers)
        try:
            failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
            log = fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise UnavailableError(
                    f"{self.name} cannot compile {name} ({sources.first_error(log)}); reinstall it", "no-compile"
                )
            return fetched("CUBIN"), log
        finally:
            nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    def cubin(self, name: str, text: str, architecture: str, afresh: bool = False) -> bytes:
        """From the cache, if it is there."""
        folder = Path(os.environ.get("PYCUDA_CACHE_DIR") or cache_folder())
        path = folder / f"{xxhash.xxh3_128_hexdigest(f'{self.name} {architecture} {text}'.encode())}.cubin"
        with suppress(OSError):
            if not afresh:
                return path.read_bytes()
        cubin, _ = self.compile(name, text, architecture)
        write_to_cache(path, cubin)
        return cubin
