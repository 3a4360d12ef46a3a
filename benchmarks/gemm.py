"""Packed GEMM at batch 1 on the cpu, against ggml's mul_mat on the same blocks and NumPy in F32. Each has one core."""

import argparse
import os
import timeit
from collections.abc import Callable
from ctypes import Structure, c_bool, c_int, c_int64, c_size_t, c_void_p, memmove
from functools import partial

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import sample
from peer import native_ggml

from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--side", type=int, default=8192)
side, cpu, ggml = parser.parse_args().side, CpuBackend(), native_ggml()
weights = sample.weights(side, side).astype(np.float32)
activations = np.random.default_rng(0).normal(size=(1, side)).astype(np.float32)


class Arena(Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def pointer_from(name: str, *arguments: object) -> c_void_p:
    (function := getattr(ggml, f"ggml_{name}")).restype = c_void_p
    return c_void_p(function(*arguments))


def ggml_product(blocks: np.ndarray, kind: int) -> Callable[[], np.ndarray]:
    """Its time includes rounding the activations to 8 bits, which ours does not do."""
    context, product = pointer_from("init", Arena(blocks.nbytes + (64 << 20))), np.empty((1, side), np.float32)
    operands = []
    for values, own in ((blocks, kind), (activations, FORMATS["F32"].ggml_type)):
        operands.append(pointer_from("new_tensor_2d", context, c_int(own), c_int64(side), c_int64(len(values))))
        memmove(pointer_from("get_data", operands[-1]), values.ctypes.data, values.nbytes)
    result, graph = pointer_from("mul_mat", context, *operands), pointer_from("new_graph", context)
    ggml.ggml_build_forward_expand(graph, result)

    def call() -> np.ndarray:
        ggml.ggml_graph_compute_with_ctx(context, graph, 1)
        memmove(product.ctypes.data, pointer_from("get_data", result), product.nbytes)
        return product

    return call


print(f"{side} x {side} on {cpu.device}\n")
print("| Format | Ours, ms | ggml, ms | Our speed over its | NumPy F32, ms | Our speed over its |\n" + "|---" * 6 + "|")
for format in (FORMATS[name] for name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0")):
    blocks = cpu.encode(weights, format).blocks
    dense = partial(np.matmul, activations, cpu.decode(blocks, format).T)
    calls = partial(cpu.multiply_packed, activations, blocks, format), ggml_product(blocks, format.ggml_type)
    np.testing.assert_allclose(calls[0](), expected := dense(), atol=1e-2, equal_nan=False)
    assert np.linalg.norm(calls[1]() - expected) < 0.02 * np.linalg.norm(expected)
    # NumPy's matrix pushes the others out of the cache before each of them.
    turns = [[timeit.timeit(call, number=1) for own in calls for call in (dense, own)] for _ in range(30)]
    numpy, ours, _, theirs = 1e3 * np.median(turns, axis=0)
    print(
        f"| {format.name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} | {numpy:.2f} | {numpy / ours:.1f} |",
        flush=True,
    )
