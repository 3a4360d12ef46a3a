"""Tells apart the reasons why a host cannot run CUDA."""

import ctypes
import re
import shutil
import subprocess
from importlib.util import find_spec
from typing import Any

from ...runtime.errors import UnavailableError

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_TEGRA = {53, 62, 72, 87, 88, 101, 110}
"""Their cubins run on no other card."""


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


def import_driver() -> Any:
    """pycuda.driver, initialised. The error lists everything that is missing."""
    faults = [fault] if (fault := _driver_fault()) else []
    if find_spec("pycuda") is None:
        remedy = "with the driver and nvcc in place, in a clone of tensorroll, run pip install '.[cuda]'"
        faults.append(("no-pycuda", f"no pycuda: {remedy} (if that does not build, see docs/cuda.md)"))
    if not shutil.which("nvcc"):
        faults.append(("no-nvcc", "no nvcc on PATH: install the CUDA toolkit, and add its bin folder"))
    if faults:
        raise UnavailableError("; ".join(text for _, text in faults), *(cause for cause, _ in faults))
    try:
        from pycuda import driver
    except ImportError as error:
        message = f"pycuda does not load with this driver ({error}); upgrade the driver, or rebuild pycuda"
        raise UnavailableError(message, "toolkit-too-new" if "symbol: cu" in str(error) else "no-pycuda") from error
    driver.init()
    return driver


def _nvcc(flag: str) -> str:
    return subprocess.run(["nvcc", flag], capture_output=True, text=True, errors="replace").stdout


def choose_architecture(card: str, capability: tuple[int, int], driver_version: int) -> str:
    """A cubin runs on any driver of its toolkit's major version, and on later cards of its own major capability."""
    if not (release := re.search(r"release (\d+)\.(\d+)", _nvcc("--version"))):
        raise UnavailableError("`nvcc --version` names no release; reinstall the CUDA toolkit", "no-nvcc")
    toolkit, major = f"the CUDA {release[1]}.{release[2]} toolkit", driver_version // 1000
    if int(release[1]) > major:
        raise UnavailableError(
            f"{toolkit} is too new for the driver, which runs CUDA {major}.{driver_version % 1000 // 10}; "
            f"upgrade the driver, or put a CUDA {major} nvcc first on PATH",
            "toolkit-too-new",
        )
    wanted = 10 * capability[0] + capability[1]
    known = [int(number) for number in re.findall(r"sm_(\d+)\b", _nvcc("--list-gpu-code"))]
    earlier = range(10 * capability[0], wanted)
    if usable := [number for number in known if number == wanted or (number in earlier and number not in _TEGRA)]:
        return f"sm_{max(usable)}"
    if known and wanted < min(known):
        raise UnavailableError(f"{toolkit} has dropped {card} (sm_{wanted}); install an older one", "card-too-old")
    raise UnavailableError(f"{toolkit} is too old for {card} (sm_{wanted}); install a newer one", "toolkit-too-old")
