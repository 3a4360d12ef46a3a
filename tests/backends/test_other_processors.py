"""The kernels built for hardware that this host may lack."""

import io
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from outside import ROOT, call, missing, tool

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS

NATIVE = ROOT / "tests/backends/native"
SOURCES = (NATIVE / "encode_stdin.cpp", ROOT / "cpu/kernels.cpp")
FLAGS = ("-std=c++17", "-ffp-contract=off", "-fno-trapping-math", "-Wno-psabi")


def assert_same_bytes_as_here(*command):
    random = np.random.default_rng(3)
    # Pairs of BF16 values, which are modest numbers when read as F32 or F16 too.
    halves = (random.normal(0, 0.1, (21, 1024)).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    halves[3], halves[4] = 0x8000, 0x3E00
    importance = np.append(random.uniform(0.01, 1, 511), 1).astype(np.float32)
    singles, first = halves.view(np.float32), halves.reshape(-1)[: 21 * 512]
    ways = [singles, singles.reshape(512, 21).T, first.reshape(21, 512), first.view(np.float16).reshape(512, 21).T]

    given = halves.tobytes() + importance.tobytes() + b"".join(one.lattice.tobytes() for one in FORMATS.values())
    output = io.BytesIO(subprocess.run(command, input=given, capture_output=True, check=True).stdout)
    seen = set()
    while name := output.readline().decode().strip():
        seen.add(name)
        for way, values in enumerate(ways[: 2 if FORMATS[name].coding == "codewords" else 4]):
            encoded = CpuBackend().encode(values, FORMATS[name], importance if way % 2 else None)
            expected = encoded.blocks.tobytes() + encoded.losses.astype(np.float32).tobytes()
            assert output.read(len(expected)) == expected, (name, way)
    assert seen == set(FORMATS)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON is emulated only on x86-64")
def test_neon_under_qemu(tmp_path):
    call("aarch64-linux-gnu-g++", *FLAGS, "-O2", "-static", "-DTENSORROLL_SET=neon", *SOURCES, "-o", tmp_path / "neon")
    assert_same_bytes_as_here(tool("qemu-aarch64"), tmp_path / "neon")


def test_avx512_through_portable_intrinsics(tmp_path):
    if not Path("/usr/include/simde").exists():
        missing("SIMDe")
    portable = ("-I", NATIVE / "simde", "-D__AVX512BW__", "-DTENSORROLL_SET=avx512")
    call("g++", *FLAGS, "-O0", *portable, *SOURCES, "-o", tmp_path / "avx512")
    assert_same_bytes_as_here(tmp_path / "avx512")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON is emulated only on x86-64")
def test_the_containers_kernels_on_neon(tmp_path):
    objects = []
    for name, flags in (("plain", ["-DTENSORROLL_PLAIN"]), ("neon", [])):
        for source in ("runs", "dense", "packed", "planes"):
            objects.append(tmp_path / f"{source}-{name}.o")
            build = (*FLAGS, "-O2", f"-DTENSORROLL_SET={name}", *flags, "-c", ROOT / f"cpu/{source}.cpp")
            call("aarch64-linux-gnu-g++", *build, "-o", objects[-1])
    operators = [NATIVE / "operator_sets.cpp", ROOT / "cpu/operators.cpp", ROOT / "cpu/plane_operator.cpp"]
    for program in ([NATIVE / "container_sets.cpp"], operators):
        linking = ("-static", "-DOTHER=neon", *program, *objects, "-ldl")
        call("aarch64-linux-gnu-g++", *FLAGS, *linking, "-o", tmp_path / "neon")
        call("qemu-aarch64", tmp_path / "neon")
