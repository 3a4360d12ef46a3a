"""Runs doctor, the back-end suite and the benchmarks on this host's GPU, and writes a report as it goes."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorroll_cli.backends.cuda import sources
from tensorroll_cli.backends.cuda.backend import CudaBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.group import AFFINE_NAMES, NAMES, group_format

ROOT = Path(__file__).parents[1]
GROUP_FORMATS = [group_format(name, 128, dtype) for name in (*NAMES, *AFFINE_NAMES) for dtype in ("F16", "BF16")]
DOCTOR = ("-P", "-m", "tensorroll_cli", "doctor", "--require", "cuda")
SUITE = (
    "-P",
    "-m",
    "pytest",
    "-q",
    "--noconftest",
    "--tb=short",
    "tests/backends/test_backends.py",
    "-k",
    "cuda and not cudaq",
)


def step(report: Path, title: str, *arguments: str) -> bool:
    started, environment = time.perf_counter(), os.environ | {"REQUIRE_CUDA": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(
        ["timeout", "--verbose", "420", sys.executable, *arguments], cwd=ROOT, env=environment, **output
    )
    outcome = f"FAILED with exit status {done.returncode}" if done.returncode else "done"
    section = f"## {title}: {outcome} in {time.perf_counter() - started:.0f} s\n\n```\n{done.stdout.strip()}\n```\n"
    with report.open("a") as file:
        print(section, file=file)
    print(section, flush=True)
    return done.returncode == 0


def fill_cache() -> None:
    """On every core, since the suite would compile its kernels one after another."""
    gpu = CudaBackend().gpu
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, text in sources.every_kernel([*FORMATS.values(), *GROUP_FORMATS]).items():
            pool.submit(gpu.compile, name, text)  # The suite reports any that fails.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report = parser.parse_args().report
    report.write_text("# GPU check\n\n")
    if not step(report, "doctor", *DOCTOR):
        sys.exit(3)
    fill_cache()
    passed = [
        step(report, "The back-end suite", *SUITE),
        step(report, "Kernels", "benchmarks/gpu_kernels.py"),
        step(report, "File to file", "benchmarks/file_to_file.py"),
    ]
    sys.exit(not all(passed))
