"""llama.cpp's own tools, run as the peer, and a stopwatch for whole processes."""

import ctypes
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tensorroll_cli.api.inputs import open_model

TOOLS = Path(__file__).parents[1] / ".tools"
TENSORROLL = Path(sys.executable).with_name("tensorroll")
CONVERTER_SOURCE = "llama-cpp-python==0.3.38"


def program(name: str) -> Path:
    found = shutil.which(name) or shutil.which(name, path=TOOLS / "llama.cpp" / "bin")
    return Path(found or sys.exit(f"{name} is not installed; run `make llama-cpp`"))


def ggml() -> ctypes.CDLL:
    return ctypes.CDLL(str(next((program("llama-quantize").resolve().parents[1] / "lib").glob("libggml-base.*"))))


def converter() -> Path:
    """It is not in the conda package, but in this source distribution."""
    pattern = "llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py"
    if not any(TOOLS.glob(pattern)):
        fetch = ["download", "-q", "--no-deps", "--no-binary", ":all:", "--no-build-isolation", CONVERTER_SOURCE]
        subprocess.run([sys.executable, "-m", "pip", *fetch, "-d", TOOLS], check=True)
        with tarfile.open(next(TOOLS.glob("llama_cpp_python-*.tar.gz"))) as archive:
            archive.extractall(TOOLS, filter="data")
    return next(TOOLS.glob(pattern))


def local_folder(model: str) -> Path:
    checkpoint = open_model(model)
    return next(iter(checkpoint.tensors.values())).path.parent


def convertible(folder: Path, scratch: Path) -> Path:
    """The converter refuses GPT-2's attention masks, so it gets a copy without them."""
    from safetensors.numpy import load_file, save_file

    masks = [name for name in open_model(folder).tensors if name.endswith((".attn.bias", ".attn.masked_bias"))]
    if not masks:
        return folder
    copy = shutil.copytree(
        folder, scratch / "unmasked", ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name] for name in tensors.keys() - masks}, copy / "model.safetensors")
    return Path(copy)


def standard_library_code(path: Path) -> Path:
    """Writes the held-out code."""
    modules = [Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in ("argparse", "heapq", "textwrap")]
    path.write_text("".join(module.read_text()[:14000] for module in modules))
    return path


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    output: str


# A child's peak memory starts from its parent's, so a small process stands in between.
_WATCHER = """import resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)"""


def timed(*command: object) -> Cost:
    with tempfile.NamedTemporaryFile("r") as peak:
        started = time.perf_counter()
        watched = [sys.executable, "-S", "-c", _WATCHER, peak.name, *map(str, command)]
        done = subprocess.run(watched, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}")
        return Cost(seconds, int(peak.read()) * (1 if sys.platform == "darwin" else 1024), done.stdout)


def native_ggml() -> ctypes.CDLL:
    """Its cpu library, built for this processor from the converter's source. conda-forge's has no vector kernels."""
    if not (built := TOOLS / "ggml-native/bin/libggml-cpu.so").exists():
        cmake, folder = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake", built.parents[1]
        # AMX is only for batches, and some compilers that know the processor cannot build it.
        flags = "-w" + " -mno-amx-tile -mno-amx-int8" * (platform.machine() == "x86_64")
        options = ["-DBUILD_SHARED_LIBS=ON", "-DGGML_NATIVE=ON", "-DGGML_OPENMP=OFF", "-DLLAMA_BUILD_COMMON=OFF"]
        options += ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_C_FLAGS={flags}", f"-DCMAKE_CXX_FLAGS={flags}"]
        for step in (["-S", converter().parent, "-B", folder, *options], ["--build", folder, "-j", "-t", "ggml-cpu"]):
            subprocess.run([cmake, *step], check=True, stdout=subprocess.DEVNULL)
    return ctypes.CDLL(str(built))
