"""Gathers the packages that `make gpu-check` installs on a host with no network, and says what must be copied there."""

import argparse
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import build_pycuda

ROOT = Path(__file__).resolve().parents[1]
KIT, SAMPLE = ROOT / ".tools/gpu-kit", ROOT / ".tools/sample"
ON_THE_HOST = ("cmake", "ninja", "numpy", "nanobind")
"""Like torch and the NVRTC that comes with it, these are left out."""
TOOLS = ("scikit-build-core", "setuptools", "wheel", "pytest", "safetensors", *ON_THE_HOST)
MOST_BYTES = 48 << 20


def luggage() -> list[Path]:
    """Beside the kit: the project's own files, and the sample."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return [path for path in (*(ROOT / name for name in names), *SAMPLE.glob("*")) if path.is_file()]


def gather(python: str, kit: Path) -> None:
    shutil.rmtree(kit, ignore_errors=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wheels = ["download", "--only-binary", ":all:", "--python-version", python, "-d", kit]
    wanted = [*project["dependencies"], *build_pycuda.NEEDS, *(name for name in TOOLS if name not in ON_THE_HOST)]
    subprocess.run([*build_pycuda.PIP, *wheels, *wanted], check=True)
    for wheel in [wheel for name in ON_THE_HOST for wheel in kit.glob(f"{name}-*.whl")]:
        wheel.unlink()
    build_pycuda.download(kit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the GPU host's version, such as 3.12")
    gather(parser.parse_args().python, KIT)
    size = sum(path.stat().st_size for path in (*luggage(), *KIT.glob("*")))
    print(f"The clone's files, .tools/gpu-kit and .tools/sample come to {size / 2**20:.1f} MiB.")
    if size > MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES >> 20} MiB.")
