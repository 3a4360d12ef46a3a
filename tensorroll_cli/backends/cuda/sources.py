"""The CUDA sources, each as one file that needs no other. Nothing here needs pycuda or a GPU."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from ...formats.protocol import RowFormat
from ..protocol import SOURCES

GEMM_TILE = 512
"""kTile in cuda/gemm.cu."""
OPTIONS = ("-std=c++17", "--fmad=false")

_INCLUDE = re.compile(r'^#include "(.+)"\n|^#pragma once\n', re.MULTILINE)


def _inlined(path: Path, seen: set[Path]) -> str:
    path = path.resolve()
    if path in seen:
        return ""
    seen.add(path)
    return _INCLUDE.sub(lambda line: _inlined(path.parent / line[1], seen) if line[1] else "", path.read_text())


@cache
def _digest() -> str:
    """Tells a program that another release lowered from one whose sources were edited."""
    return xxhash.xxh32_hexdigest("".join(_inlined(path, set()) for path in sorted(SOURCES.glob("cuda/*.cu"))).encode())


@cache
def source(kernel: str, format: str | None) -> tuple[str, str]:
    """The name and the text of cuda/KERNEL.cu for one format."""
    text = _inlined(SOURCES / "cuda" / f"{kernel}.cu", set())
    top = f"// Written by tensorroll (kernels {_digest()}) for: nvcc -cubin {' '.join(OPTIONS)} -arch=sm_NN\n"
    if format is None:
        return f"{kernel}.cu", top + text
    return f"{kernel}-{format}.cu", f"{top}#define FORMAT {format}\n{text}"


def source_for(kernel: str, format: RowFormat | None) -> tuple[str, str]:
    """`kernel` is one of the format's `native` ones, or `dense` or `runs`."""
    if format and format.by_rows:
        kernel = "feedback"
    return source("encode" if kernel == "decode" else kernel, format.kernel if format else None)


def every_kernel(formats: Iterable[RowFormat]) -> dict[str, str]:
    """The text of each source, by its name."""
    of_formats = (source_for(kernel, format) for format in formats for kernel in sorted(format.native))
    return dict([source("dense", None), source("runs", None), *of_formats])


def check(text: str) -> str:
    if not shutil.which("nvcc"):
        return "not compiled, as nvcc is not on PATH"
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(text)
        command = ["nvcc", "-cubin", *OPTIONS, "-arch=sm_90", "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    return f"does not compile: {first_error(done.stderr)}" if done.returncode else "compiles for sm_90"


def first_error(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["it said nothing"]
    return next((line for line in lines if re.search("error|fatal", line)), lines[-1])
