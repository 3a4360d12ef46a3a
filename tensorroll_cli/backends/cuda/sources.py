"""The CUDA sources, each as one file that needs no other. Nothing here needs pycuda or a GPU."""

import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ...formats.group import GroupFormat
from ...formats.protocol import RowFormat
from ..protocol import SOURCES

GEMM_TILE = 512
"""kTile in cuda/gemm.cu."""
OPTIONS = ("-std=c++17", "--fmad=false")

_INCLUDE = re.compile(r'^#include "(.+)"\n|^#pragma once\n', re.MULTILINE)


def _inlined(path: Path, seen: set[Path]) -> str:
    if (path := path.resolve()) in seen:
        return ""
    seen.add(path)
    return _INCLUDE.sub(lambda line: _inlined(path.parent / line[1], seen) if line[1] else "", path.read_text())


@cache
def source(kernel: str, format: str | None) -> tuple[str, str]:
    """The name and the text of cuda/KERNEL.cu for one format."""
    text = _inlined(SOURCES / "cuda" / f"{kernel}.cu", set())
    top = f"// Written by tensorroll, which compiles it with: nvcc -cubin {' '.join(OPTIONS)} -arch=sm_NN\n"
    if format is None:
        return f"{kernel}.cu", top + text
    return f"{kernel}-{format}.cu", f"{top}#define FORMAT {format}\n{text}"


def source_for(kernel: str, format: RowFormat | None) -> tuple[str, str]:
    """`kernel` is one of the format's `native` ones, or `dense` or `runs`."""
    if isinstance(format, GroupFormat):
        return source("scaled", None)
    return source("encode" if kernel == "decode" else kernel, format.name if format else None)


def every_kernel(formats: Iterable[RowFormat]) -> Iterator[tuple[str, str | None]]:
    """The arguments of `source`."""
    yield "dense", None
    yield "runs", None
    yield "scaled", None
    for format in formats:
        for kernel in ("encode", "feedback", "gemm") if format.block_size > 1 else ("encode",):
            yield kernel, format.name


def check(text: str) -> str:
    if not shutil.which("nvcc"):
        return "not compiled, as nvcc is not on PATH"
    with TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(text)
        command = ["nvcc", "-cubin", *OPTIONS, "-arch=sm_90", "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    return f"does not compile: {first_error(done.stderr)}" if done.returncode else "compiles for sm_90"


def first_error(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["nvcc said nothing"]
    return next((line for line in lines if re.search("error|fatal", line)), lines[-1])
