"""Builds pycuda into a folder, on any host that has nvcc: with or without a driver, and with nvcc behind a wrapper."""

import argparse
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

PYCUDA = "pycuda==2026.1"
NEEDS = ("mako", "platformdirs", "pytools", "siphash24")
PIP = (sys.executable, "-m", "pip", "-q")


def toolkit() -> Path:
    """The folder above cuda.h, as nvcc itself reports it."""
    dry_run = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", "/dev/null"], capture_output=True, text=True)
    return Path(re.findall(r'INCLUDES="-I([^"]+)"', dry_run.stderr)[0]).resolve().parent


def download(folder: Path) -> None:
    subprocess.run([*PIP, "download", "--no-deps", "--no-build-isolation", PYCUDA, "-d", folder], check=True)


def build(archive: Path, target: Path) -> None:
    with TemporaryDirectory() as name:
        with tarfile.open(archive) as opened:
            opened.extractall(name, filter="data")
        source = next(Path(name).iterdir())
        # Linking needs only the driver's name, and one of its symbols so that the linker keeps that name.
        link = ["g++", "-shared", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", Path(name, "libcuda.so")]
        subprocess.run(link, input=b"void cuInit(void) {}", check=True)
        settings = {
            "CUDA_ROOT": str(toolkit()),
            "CUDA_ENABLE_CURAND": False,
            "CUDADRV_LIB_DIR": [name],
            "CXXFLAGS": ["-O0", "-g0", "-w"],  # It only passes calls on, and this builds three times as fast.
        }
        (source / "siteconf.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
        install = ["install", "--no-deps", "--no-build-isolation", "--upgrade", "--target", target, source]
        subprocess.run([*PIP, *install], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    subprocess.run([*PIP, "install", "numpy", "setuptools", "wheel"], check=True)  # Its setup.py imports them.
    with TemporaryDirectory() as downloads:
        download(Path(downloads))
        subprocess.run([*PIP, "install", "--upgrade", "--target", arguments.target, *NEEDS], check=True)
        build(next(Path(downloads).glob("pycuda-*.tar.gz")), arguments.target)
