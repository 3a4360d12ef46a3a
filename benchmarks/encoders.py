"""Each encoder against ggml_quantize_chunk: one core, packing included, on real weights."""

import argparse
import ctypes
import time
from collections.abc import Callable
from functools import partial
from timeit import repeat

import gguf
import numpy as np
from numpy.typing import NDArray
from peer import ggml

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.hessian import factorize
from tensorroll_cli.formats.protocol import RowFormat
from tensorroll_cli.sources.tensor import widened

Floats = NDArray[np.float32]
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def matrices(model: str) -> list[Floats]:
    """The first rows of the embedding and of each matrix in the middle layer, where rows suit every format."""
    opened = open_model(model).language("measured")
    found = []
    for one in opened.parameters:
        if one.role.matrix and one.layer in (None, opened.family.layers // 2) and one.shape[1] % 256 == 0:
            values = widened(one.source.read(range(one.source.shape[0])))
            found.append(np.ascontiguousarray((values.T if one.transposed else values)[: arguments.rows]))
    return found


def peer_encode(values: Floats, format: RowFormat, importance: Floats | None) -> NDArray[np.uint8]:
    blocks = np.empty((len(values), format.bytes_of(values.shape[1:])), np.uint8)
    if importance is None and format.coding == "codewords":  # It will not encode most of these without one.
        importance = np.ones(values.shape[1], np.float32)
    source, target, weights = (
        ctypes.c_void_p(None if a is None else a.ctypes.data) for a in (values, blocks, importance)
    )
    GGML.ggml_quantize_chunk(format.ggml_type, source, target, *map(ctypes.c_int64, (0, *values.shape)), weights)
    return blocks


def our_encode(values: Floats, format: RowFormat, importance: Floats | None) -> NDArray[np.uint8]:
    return CPU.encode(values, format, importance).blocks


def trial(
    encode: Callable[[Floats, RowFormat, Floats | None], NDArray[np.uint8]], format: RowFormat, weighted: bool
) -> tuple[float, list[float]]:
    """Million weights a second, from each matrix's best time, and each matrix's error by the `gguf` decoder."""
    seconds, errors = 0.0, []
    for values in MATRICES:
        importance = np.random.default_rng(0).lognormal(size=values.shape[1]).astype(np.float32) if weighted else None
        times = []
        for _ in range(arguments.repeats):
            started = time.perf_counter()
            blocks = encode(values, format, importance)
            times.append(time.perf_counter() - started)
        seconds += min(times)
        squares = (gguf.dequantize(blocks, gguf.GGMLQuantizationType(format.ggml_type)) - values) ** 2
        errors.append(float(np.sum(squares if importance is None else squares * importance, dtype=np.float64)))
    return sum(values.size for values in MATRICES) / seconds / 1e6, errors


def feedback_speed(format: RowFormat) -> float:
    """With a whole Hessian of random inputs, which is factored beforehand."""
    seconds = 0.0
    for values in MATRICES:
        inputs = np.random.default_rng(0).standard_normal((256, values.shape[1]), np.float32)
        factor = factorize(inputs.T @ inputs, 0.2, group=format.ordered_in)
        seconds += min(repeat(partial(CPU.encode, values, format, factor), repeat=arguments.repeats, number=1))
    return sum(values.size for values in MATRICES) / seconds / 1e6


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=MODELS)
parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[name for name in FORMATS if name[0] in "QIMN"])
parser.add_argument("--rows", type=int, default=512, help="of each matrix")
parser.add_argument("--repeats", type=int, default=5)
arguments = parser.parse_args()
GGML, CPU = ggml(), CpuBackend()
MATRICES = [values for model in arguments.models for values in matrices(model)]

print(f"{sum(values.size for values in MATRICES):,} weights in {len(MATRICES)} matrices on {CPU.device}\n")
heads = (
    "| Format | Ours | ggml | Speed | Error | With importance: ours | ggml | Speed | Error | With feedback | Speed |"
)
print(heads + "\n|" + "---|" * 11)
for format in map(FORMATS.__getitem__, arguments.formats):
    cells = [format.name]
    for weighted in (False, True):
        (ours, our_errors), (theirs, their_errors) = (
            trial(our_encode, format, weighted),
            trial(peer_encode, format, weighted),
        )
        worst = max(a / b for a, b in zip(our_errors, their_errors, strict=True))
        cells += [f"{ours:.0f}", f"{theirs:.1f}", f"{ours / theirs:.1f}x", f"{worst:.3f}"]
    fed = feedback_speed(format)
    print(f"| {' | '.join(cells)} | {fed:.1f} | {fed / theirs:.1f}x |", flush=True)
