"""The layers of an 8B-shaped model, encoded with error feedback from the host's memory, on cuda and on cpu.

Every matrix sends its own factor. The factors are made beforehand, and that is not timed.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import sample

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.backends.cuda.backend import CudaBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.hessian import Factor, factorize
from tensorroll_cli.formats.low_rank import LowRank
from tensorroll_cli.sources.scan import window_rows, windows

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--rank", type=int, default=512, help="of the Hessians")
parser.add_argument("--rows", type=int, help="at most so many of each matrix")
parser.add_argument("--format", default="Q4_K", choices=FORMATS)
arguments = parser.parse_args()
WIDTH, FORMAT, CPU, CUDA = arguments.width, FORMATS[arguments.format], CpuBackend(), CudaBackend()
WIDE = 7 * WIDTH // 512 * 256
SHAPES = [(WIDTH, WIDTH)] * 2 + [(WIDTH // 4, WIDTH)] * 2 + [(WIDE, WIDTH)] * 2 + [(WIDTH, WIDE)]
LAYER = [sample.weights(min(rows, arguments.rows or rows), columns) for rows, columns in SHAPES]


@cache
def factor_for(columns: int) -> Factor:
    vectors = np.random.default_rng(0).normal(size=(columns, min(arguments.rank, columns // 8))).astype(np.float32)
    return factorize(LowRank(2 * np.square(vectors).sum(1), vectors), 0.1)


def on_cuda(values: np.ndarray) -> np.ndarray:
    factor = factor_for(values.shape[1])
    return CUDA.encode(values, FORMAT, replace(factor, panels=factor.panels.view())).blocks


def on_cpu(values: np.ndarray) -> np.ndarray:
    return CPU.encode(values, FORMAT, factor_for(values.shape[1])).blocks


first = [on_cuda(values) for values in LAYER]
pieces = [one[own.start : own.stop] for one in LAYER for own in windows(len(one), window_rows(one.shape))]
weights = sum(values.size for values in LAYER)
with ThreadPoolExecutor(os.cpu_count()) as pool:
    started = time.perf_counter()
    expected = [blocks.ravel() for blocks in pool.map(on_cpu, pieces)]
    print(f"One layer of {weights:,} weights on {os.cpu_count()} cores: {time.perf_counter() - started:.2f} s")
    np.testing.assert_array_equal(np.concatenate([blocks.ravel() for blocks in first]), np.concatenate(expected))
    print(f"{CUDA.device} wrote the same bytes.")
    for layers in sorted({1, arguments.layers}):
        started = time.perf_counter()
        for _ in pool.map(on_cuda, LAYER * layers):
            pass
        seconds = time.perf_counter() - started
        print(
            f"{layers} of those layers on it: {seconds:.2f} s, {layers * weights / seconds / 1e9:.3g} billion weights/s"
        )
