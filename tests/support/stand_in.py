"""Real pycuda over stand-ins for the driver and for NVRTC, in processes of their own. Nothing here runs on a GPU."""

import os
import runpy
import subprocess

from outside import ROOT, call, missing, tool

FOLDER, PYCUDA = ROOT / "tests/backends/cuda_stand_in", ROOT / ".tools/pycuda"


def environment(scratch):
    """Builds the driver, in which every call of pycuda's that it does not define answers "not supported"."""
    tool("nvcc")
    extension = next(PYCUDA.glob("pycuda/_driver*.so"), None) or missing("pycuda (run `make pycuda`)")
    calls = [name for name in call("nm", "-Du", extension).split() if name.startswith("cu")]
    (scratch / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {name}() {{ return 801; }}\n" for name in calls)
    )
    headers = runpy.run_path(ROOT / "scripts/build_pycuda.py")["toolkit"]() / "include"
    call("g++", "-c", "-fPIC", "-O1", "-fcf-protection=none", FOLDER / "threads.cpp", "-o", scratch / "threads.o")
    sources = (FOLDER / "driver.cpp", scratch / "threads.o", "-x", "c", scratch / "rest.c")
    call("g++", "-shared", "-fPIC", "-w", "-fsanitize=address", "-I", headers, *sources, "-o", scratch / "libcuda.so.1")
    (nvrtc := scratch / "site/nvidia/cu13/lib/libnvrtc.so.13").parent.mkdir(parents=True)
    call("g++", "-shared", "-fPIC", f'-DCOMPILE="{FOLDER / "compile"}"', FOLDER / "nvrtc.cpp", "-o", nvrtc)
    runtimes = [call("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    return os.environ | {
        "LD_LIBRARY_PATH": str(scratch),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:handle_abort=0:detect_stack_use_after_return=0",
        "PYTHONPATH": f"{PYCUDA}{os.pathsep}{scratch / 'site'}",
        "XDG_CACHE_HOME": str(scratch),
        "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),  # noqa: PTH111
        "PYCUDA_CACHE_DIR": str(scratch),
        "STAND_IN": "1",
    }


def run(environment, *command, status=0, **settings):
    """`settings` are the stand-in's, without their prefix."""
    environment = environment | {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    assert "PyCUDA" not in done.stderr or status, done.stderr
    return done
