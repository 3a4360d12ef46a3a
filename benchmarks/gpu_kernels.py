"""The CUDA kernels with their data on the device: encoders, and packed GEMM at batch 1 against cuBLAS FP16."""

import argparse
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import cycle

import numpy as np
import sample

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.backends.cuda import encoding, gemm
from tensorroll_cli.backends.cuda.backend import CudaBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.protocol import RowFormat

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=8192)
parser.add_argument("--launches", type=int, default=400)
parser.add_argument("--formats", nargs="+", default=["Q4_0", "Q4_K", "Q6_K", "Q8_0"])
arguments = parser.parse_args()
SIDE, CPU, CUDA = arguments.side, CpuBackend(), CudaBackend()
WEIGHTS = sample.weights(SIDE, SIDE)
ACTIVATIONS = np.random.default_rng(0).normal(size=(1, SIDE)).astype(np.float32)
COPIES = 8  # Of the weights, used in turn: one packed matrix would fit in an H100's cache.


def seconds(launch: Callable[[], object], wait: Callable[[], object]) -> float:
    """For each launch, in the best of three rounds."""
    rounds = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(arguments.launches):
            launch()
        wait()
        rounds.append(time.perf_counter() - started)
    return min(rounds) / arguments.launches


def encoding_seconds(format: RowFormat, expected: np.ndarray) -> float:
    jobs = [encoding.Job(WEIGHTS, None, with_blocks=True)]
    with CUDA.gpu.lane() as lane:
        (table,) = encoding.place_jobs(lane, jobs, (format,))
        encoding.launch_jobs(lane, jobs, format, table)
        np.testing.assert_array_equal(lane.fetch("results")[0], expected.reshape(-1))
        return seconds(lambda: encoding.launch_jobs(lane, jobs, format, table), lane.wait)


def product_seconds(format: RowFormat, blocks: np.ndarray) -> float:
    with CUDA.gpu.lane() as lane:
        copies = cycle(lane.send("weights", [blocks] * COPIES))
        (x,), (out,) = lane.send("inputs", [gemm.interleaved(ACTIVATIONS)]), lane.reserve("results", [4 * SIDE])

        def launch() -> None:
            gemm.launch_product(lane, format, x, next(copies), out, 1, SIDE, SIDE)

        launch()
        expected = CPU.multiply_packed(ACTIVATIONS, blocks, format)[0]
        np.testing.assert_allclose(lane.fetch("results")[0].view(np.float32), expected, atol=1e-2, equal_nan=False)
        return seconds(launch, lane.wait)


def cublas_seconds() -> float | None:
    if not find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    x = torch.from_numpy(ACTIVATIONS).half().cuda()
    copies = cycle([torch.from_numpy(WEIGHTS).cuda() for _ in range(COPIES)])
    return seconds(lambda: torch.nn.functional.linear(x, next(copies)), torch.cuda.synchronize)


peer = cublas_seconds()
print(f"{SIDE} x {SIDE} on {CUDA.device}. Each result was checked against the cpu's before it was timed.")
print(f"cuBLAS FP16: {f'{1e6 * peer:.1f} µs' if peer else 'not measured, as it needs torch with CUDA'}\n")
print("| Format | Encoding, billion weights/s | GEMM, µs | Speed over cuBLAS |\n|---|---|---|---|")
for format in (FORMATS[name] for name in arguments.formats):
    blocks = CPU.encode(WEIGHTS, format).blocks
    rate, product = WEIGHTS.size / encoding_seconds(format, blocks) / 1e9, product_seconds(format, blocks)
    print(f"| {format.name} | {rate:.3g} | {1e6 * product:.1f} | {f'{peer / product:.2f}x' if peer else ''} |")
