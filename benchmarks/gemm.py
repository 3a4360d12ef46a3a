"""Packed GEMM at batch 1 on the cpu, against NumPy in F32. Each has one core."""

import argparse
import os
import timeit
from functools import partial

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import sample

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=8192)
side, cpu = parser.parse_args().side, CpuBackend()
weights = sample.weights(side, side).astype(np.float32)
activations = np.random.default_rng(0).normal(size=(1, side)).astype(np.float32)

print(f"{side} x {side} on {cpu.device}\n\n| Format | Ours, ms | NumPy F32, ms | Speed |\n|---|---|---|---|")
for format in (FORMATS[name] for name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0")):
    blocks = cpu.encode(weights, format).blocks
    decoded = cpu.decode(blocks, format)
    calls = partial(cpu.multiply_packed, activations, blocks, format), partial(np.matmul, activations, decoded.T)
    np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-2, equal_nan=False)
    # In turn, so that NumPy's matrix pushes ours out of the cache.
    ours, theirs = np.median([[timeit.timeit(call, number=1) for call in calls] for _ in range(30)], axis=0)
    print(f"| {format.name} | {1e3 * ours:.2f} | {1e3 * theirs:.2f} | {theirs / ours:.1f}x |", flush=True)
