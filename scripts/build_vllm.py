"""Builds vLLM's CPU back end from its source distribution into a folder, for x86-64 Linux. A second run resumes.

FOLDER/python then runs a script that imports vllm. The compiler is conda-forge's. vLLM's own build would clone oneDNN;
this one takes Debian's source of it, so it needs a Debian host. The result is too slow to serve with.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

VLLM = "0.36.0"
DEBIAN = "trixie"
"""It has oneDNN 3.7."""
TOOLCHAIN = ("gxx_linux-64=14", "sysroot_linux-64=2.28", "libnuma")
PACKAGES = (
    "torch==2.13.0",
    "cmake",
    "ninja",
    "numba",
    "triton",
    "setuptools<81",
    "setuptools-rust",
    "setuptools-scm",
    "wheel",
)


def run(*command: object, **variables: object) -> None:
    subprocess.run(list(map(str, command)), check=True, env=os.environ | {k: str(v) for k, v in variables.items()})


def fetch_vllm(pip: Path, folder: Path) -> None:
    options = "--no-deps", "--no-binary", "vllm", "--no-build-isolation", "-d", folder
    run(pip, "download", "-q", *options, f"vllm=={VLLM}", VLLM_TARGET_DEVICE="empty", VLLM_VERSION_OVERRIDE=VLLM)


def fetch_onednn(folder: Path) -> None:
    """With lists of its own, so that the host's stay as they are."""
    asking = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirror = subprocess.check_output(asking, text=True).split()[0]
    (folder / "sources.list").write_text(f"deb-src {mirror} {DEBIAN} main\n")
    (folder / "lists").mkdir(exist_ok=True)
    places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": "."}
    apt = ["apt-get", "-qq", *(f"-oDir::{key}={folder / name}" for key, name in places.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "source", "--download-only", "onednn"], check=True, cwd=folder)


def unpacked(folder: Path, fetch: Callable[[Path], None], archive: str) -> Path:
    if not folder.exists():
        with TemporaryDirectory(dir=folder.parent) as name:
            fetch(scratch := Path(name))
            with tarfile.open(next(scratch.glob(archive))) as opened:
                opened.extractall(scratch / "source", filter="data")
            next((scratch / "source").iterdir()).rename(folder)
    return folder


def extension() -> str:
    """The one that vLLM imports on this processor."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return "_C" if "avx512_bf16" in flags else "_C_AVX512" if "avx512f" in flags else "_C_AVX2"


def build(folder: Path, conda: str) -> None:
    prefix, programs, work = folder / "toolchain", folder / "venv/bin", folder / "build"
    folder.mkdir(parents=True, exist_ok=True)
    onednn = unpacked(folder / "onednn", fetch_onednn, "*.orig.tar.*")
    if not (compiler := prefix / "bin/x86_64-conda-linux-gnu-g++").exists():
        run(conda, "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge", *TOOLCHAIN)
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "-q", "--no-compile", *PACKAGES)
    vllm = unpacked(folder / "vllm", partial(fetch_vllm, programs / "pip"), "*.tar.gz")
    run(programs / "pip", "install", "-q", "--no-compile", "-r", vllm / "requirements/common.txt")

    settings = {
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_C_COMPILER": compiler.with_name(compiler.name.replace("g++", "gcc")),
        "CMAKE_CXX_FLAGS": f"-O1 -I{prefix}/include -L{prefix}/lib",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_CXX_FLAGS_RELEASE": "-DNDEBUG",
        # Without oneDNN's x86 kernels, which take longer to build than all else, floats are multiplied by torch.
        "DNNL_TARGET_ARCH": "ARCH_GENERIC",
        "DNNL_ARCH_OPT_FLAGS": "-O0",
        "CMAKE_MAKE_PROGRAM": programs / "ninja",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PYTHON_EXECUTABLE": programs / "python",
    }
    options = (f"-D{key}={value}" for key, value in settings.items())
    run(programs / "cmake", "-G", "Ninja", "-S", vllm, "-B", work, *options, FETCHCONTENT_SOURCE_DIR_ONEDNN=onednn)
    run(programs / "cmake", "--build", work, "--target", extension(), "-j", os.cpu_count())
    run(programs / "cmake", "--install", work, "--component", extension(), "--prefix", vllm)

    variables = {"PYTHONPATH": vllm, "LD_LIBRARY_PATH": prefix / "lib", "VLLM_TARGET_DEVICE": "cpu"}
    # Triton's CPU back end is not in the registry, so its interpreter runs the few kernels that prepare a batch.
    variables |= {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": ""}
    words = ["exec", "env", *(f"{key}={value}" for key, value in variables.items()), str(programs / "python")]
    (folder / "python").write_text(f'#!/bin/sh\n{shlex.join(words)} "$@"\n')
    (folder / "python").chmod(0o755)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conda", default="micromamba")
    arguments = parser.parse_args()
    build(arguments.folder.absolute(), arguments.conda)
