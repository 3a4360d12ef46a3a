"""ggml's block formats, and the floats, whose block is one value. The arithmetic is in kernels/."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..sources.tensor import ARRAY_TYPES, Values, widened
from .arrays import Floats
from .hessian import Hessian
from .kernels import Blocks
from .lattice import lattice_of
from .protocol import Kernels, RowFormat, RowReader, Shape, matrix_of

_HALF = 65504.0


@dataclass(frozen=True)
class BlockFormat(RowFormat):
    ggml_type: int
    file_type: int
    """What llama.cpp calls a file that is mostly of this format."""
    packed_gemm: bool = True
    """Whether kernels/formats.h lists it as having one. If not, a GEMM decodes it first."""

    @property
    def native(self) -> frozenset[str]:
        kernels = frozenset(("encode", "decode", "feedback"))
        return kernels | {"gemm"} if self.packed_gemm else kernels

    @property
    def team(self) -> int:
        return 16

    def alternatives(self, columns: int) -> Iterable[RowFormat]:
        return BLOCK_FORMATS.values()


@dataclass(frozen=True)
class OctetFormat(BlockFormat):
    """Its kernels round eight values at a time."""

    packed_gemm: bool = False

    @property
    def team(self) -> int:
        return 1


class LatticeFormat(OctetFormat):
    """Runs of 4 or 8 values are codewords."""

    coding = "codewords"

    @property
    def lattice(self) -> NDArray[np.uint32]:
        return lattice_of(self.name)


class Fp4Format(OctetFormat):
    """For GPUs that multiply it natively. It loses more than others of about its width."""

    coding = "fp4"


class TernaryFormat(OctetFormat):
    coding = "ternary"


def is_ternary(values: Values) -> bool:
    """Whether the nonzero values of each whole block have one magnitude. False if all values are zero."""
    sizes = np.abs(widened(values)[:, : values.shape[1] // 256 * 256]).reshape(-1, 256)
    return bool(sizes.any() and np.all((sizes == 0) | (sizes == sizes.max(1, keepdims=True))))


class FloatFormat(BlockFormat):
    @property
    def native(self) -> frozenset[str]:
        return frozenset(("encode", "decode"))

    def encode_array(self, kernels: Kernels, values: Floats, hessian: Hessian | None, by_columns: bool) -> Blocks:
        if self.name == "F32":
            return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return super().encode_array(kernels, values, None, by_columns)

    def row_reader(self, kernels: Kernels, data: Blocks, shape: Shape, by_columns: bool) -> RowReader:
        stored = data.view(ARRAY_TYPES[self.name]).reshape(matrix_of(shape))
        return lambda rows: stored[rows].copy() if self.name == "F32" else widened(stored[rows])


# Narrowest first; of two that are equally wide, the one that is usually better.
BLOCK_FORMATS = {
    format.name: format
    for format in (
        LatticeFormat("IQ1_S", 256, 50, _HALF * 12, 19, 24),
        TernaryFormat("TQ1_0", 256, 54, _HALF, 34, 36),
        LatticeFormat("IQ1_M", 256, 56, _HALF * 12, 29, 31),
        LatticeFormat("IQ2_XXS", 256, 66, _HALF * 100, 16, 19),
        TernaryFormat("TQ2_0", 256, 66, _HALF, 35, 37),
        LatticeFormat("IQ2_XS", 256, 74, _HALF * 100, 17, 20),
        LatticeFormat("IQ2_S", 256, 82, _HALF * 100, 22, 28),
        BlockFormat("Q2_K", 256, 84, _HALF * 15, 10, 10),
        LatticeFormat("IQ3_XXS", 256, 98, _HALF * 300, 18, 23),
        BlockFormat("Q3_K", 256, 110, _HALF * 31 * 3, 11, 12),
        LatticeFormat("IQ3_S", 256, 110, _HALF * 300, 21, 26),
        BlockFormat("IQ4_XS", 256, 136, _HALF * 28 * 95, 23, 30),
        Fp4Format("MXFP4", 32, 17, 2.0**56, 39, 38),
        BlockFormat("Q4_K", 256, 144, _HALF * 61, 12, 15),
        BlockFormat("IQ4_NL", 32, 18, _HALF * 95, 20, 25),
        BlockFormat("Q4_0", 32, 18, _HALF * 7, 2, 2),
        Fp4Format("NVFP4", 64, 36, 448.0 * 6, 40, 39),
        BlockFormat("Q4_1", 32, 20, _HALF, 3, 3),
        BlockFormat("Q5_K", 256, 176, _HALF * 61, 13, 17),
        BlockFormat("Q5_0", 32, 22, _HALF * 14, 6, 8),
        BlockFormat("Q5_1", 32, 24, _HALF, 7, 9),
        BlockFormat("Q6_K", 256, 210, _HALF * 128 * 29, 14, 18),
        BlockFormat("Q8_0", 32, 34, _HALF * 125, 8, 7),
        FloatFormat("F16", 1, 2, _HALF, 1, 1),
        FloatFormat("BF16", 1, 2, float.fromhex("0x1.fep127"), 30, 32),
        FloatFormat("F32", 1, 4, math.inf, 0, 0),
    )
}
