"""Tells apart the reasons why a host cannot run CUDA."""

import ctypes
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from ...runtime.errors import UnavailableError
from .compiler import PACKAGES, Compiler

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_BUILD_NEEDS = "whose build of pycuda needs g++, Python's headers, the driver, and the CUDA toolkit with nvcc on PATH"


def _driver_fault() -> tuple[str, str] | None:
    """Asked of the driver itself, so that the answer does not wait for pycuda to be built."""
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return "no-driver", "no NVIDIA driver (libcuda.so.1): install one, or start the container with --gpus"
    if status == _STUB_LIBRARY:
        return "no-driver", "libcuda.so.1 is the toolkit's stub, not a driver: take its folder off LD_LIBRARY_PATH"
    if status == _NO_DEVICE:
        return "no-device", "the driver sees no device: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    if status:
        return "broken-driver", f"the driver does not start (CUDA error {status}): check `nvidia-smi`, or reboot"
    return None


def _driver_major() -> int:
    with suppress(OSError):
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000
    return max(PACKAGES)


def import_driver() -> tuple[Any, Compiler]:
    """pycuda.driver, initialised, and a compiler for it. The error lists everything that is missing."""
    faults = []
    if fault := _driver_fault():
        faults.append(fault)
    if find_spec("pycuda") is None:
        faults.append(("no-pycuda", f"no pycuda: in a clone of tensorroll, run pip install '.[cuda]', {_BUILD_NEEDS}"))
    compiler = Compiler.find(_driver_major())
    if not compiler:
        faults.append(
            ("no-nvrtc", f"no NVRTC: run pip install {PACKAGES.get(_driver_major(), PACKAGES[max(PACKAGES)])}")
        )
    if faults or not compiler:
        raise UnavailableError("; ".join(text for _, text in faults), *(cause for cause, _ in faults))
    try:
        from pycuda import driver
    except ImportError as error:
        message = f"pycuda does not load with this driver ({error}); upgrade the driver, or rebuild pycuda"
        raise UnavailableError(message, "toolkit-too-new" if "symbol: cu" in str(error) else "no-pycuda") from error
    driver.init()
    return driver, compiler
