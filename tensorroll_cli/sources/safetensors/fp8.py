"""FP8 weights and their scales, read as the F32 values that they stand for."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from ...runtime.documents import ExternalDocument, parse
from ...runtime.errors import InputError
from ..tensor import Decoded, Tensor, widened

Block = tuple[int, int]
"""The rows and columns that share a scale."""
_USUAL_BLOCK = (128, 128)
_SCALES = ("_scale_inv", "_scale")
"""Both multiply: `inv` is the inverse of what the weights were once multiplied by."""
_OF_ACTIVATIONS = (".input_scale", ".input_scale_ub", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")


class _Weights(ExternalDocument):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _Group(ExternalDocument):
    weights: _Weights | None = None


class Scheme(ExternalDocument):
    """The `quantization_config` of an FP8 checkpoint."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    config_groups: dict[str, _Group] = {}

    @property
    def weights(self) -> list[_Weights]:
        return [group.weights for group in self.config_groups.values() if group.weights]

    def blocks(self, rows: int, columns: int) -> list[Block]:
        """Those that a matrix may have."""
        if self.weight_block_size:
            return [self.weight_block_size]
        named = [weights.block_structure for weights in self.weights if weights.block_structure]
        groups = [(1, weights.group_size) for weights in self.weights if weights.group_size and weights.group_size > 0]
        return [*named, *groups, (rows, columns), (1, columns), _USUAL_BLOCK]


def scheme_of(quantization: Mapping[str, Any], origin: object) -> Scheme | None:
    """None unless FP8 values times their scales are all there is to its weights."""
    method = quantization.get("quant_method")
    origin = f"{origin}: quantization_config"
    if method in ("fp8", "fbgemm_fp8"):
        return parse(Scheme, quantization, origin)
    if quantization.get("format") != "float-quantized" or quantization.get("transform_config"):
        return None
    scheme = parse(Scheme, quantization, origin)
    return scheme if all((w.type, w.num_bits, w.symmetric) == ("float", 8, True) for w in scheme.weights) else None


@cache
def e4m3_values() -> NDArray[np.float32]:
    """Of each byte. There are two NaNs, and no infinity."""
    exponent, fraction = np.divmod(np.arange(127), 8)
    positive = np.append(np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10), np.nan)
    return np.concatenate([positive, -positive]).astype(np.float32)


def _products(codes: Tensor, scales: Tensor, block: Block, rows: range) -> NDArray[np.float32]:
    """Blocks start afresh in each matrix of a stack."""
    height, columns = codes.shape[-2:]
    matrix, row = np.divmod(np.arange(rows.start, rows.stop), height)
    bands = matrix * -(-height // block[0]) + row // block[0]
    factors = widened(scales.read(range(bands[0], bands[-1] + 1)))[bands - bands[0]]
    values = e4m3_values().take(codes.read(rows))
    with np.errstate(over="ignore", invalid="ignore"):  # The scan counts what is not finite.
        values *= factors.repeat(min(block[1], columns), axis=1)[:, :columns]
    return values


def _multiplied(codes: Tensor, scales: Tensor, scheme: Scheme) -> Decoded:
    if codes.dtype != "F8_E4M3" or len(codes.shape) < 2 or not codes.bytes or not scales.numeric:
        raise InputError(
            f"{codes.name}: it is {codes.dtype} {list(codes.shape)} with {scales.dtype} scales; "
            "only F8_E4M3 matrices with F32, F16 or BF16 scales can be read, so give the unquantized original"
        )
    *stack, rows, columns = codes.shape
    grids = {block: (*stack, -(-rows // block[0]), -(-columns // block[1])) for block in scheme.blocks(rows, columns)}
    for block, grid in grids.items():
        # Axes of length 1 may be left off the end.
        if (*scales.shape, *[1] * (len(grid) - len(scales.shape))) == grid:
            return Decoded.of(codes, codes.shape, partial(_products, codes, replace(scales, shape=grid), block))
    wanted = " or ".join(f"{list(grid)} for blocks of {block[0]}x{block[1]}" for block, grid in grids.items())
    raise InputError(
        f"{scales.name}: its shape is {list(scales.shape)}, but a weight of {list(codes.shape)} needs {wanted}; "
        "correct weight_block_size in config.json, or download the checkpoint again"
    )


def multiplied_out(stored: Mapping[str, Tensor], scheme: Scheme | None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors without the scales, and what became of each scale. Where nothing is scaled, FP8 is just a dtype."""
    scales = {
        name: next((stored[name + suffix] for suffix in _SCALES if name + suffix in stored), None)
        for name, tensor in stored.items()
        if tensor.dtype.startswith("F8_") and not name.endswith(_SCALES)
    }
    if not (scheme or any(scales.values())):
        return dict(stored), {}
    tensors = dict(stored)
    used = {name: "a scale for FP8 activations" for name in stored if name.endswith(_OF_ACTIVATIONS)}
    for name, scale in scales.items():
        if scale is None:
            raise InputError(f"{name}: it is FP8, but has no {name}_scale_inv or {name}_scale; is a shard missing?")
        tensors[name] = _multiplied(stored[name], scale, scheme or Scheme())
        used[scale.name] = f"multiplied into {name}"
    if stray := [name for name in stored if name.endswith((".weight_scale", ".weight_scale_inv")) and name not in used]:
        raise InputError(f"{stray[0]}: it scales no FP8 weight; remove it if that weight is already multiplied out")
    return {name: tensor for name, tensor in tensors.items() if name not in used}, used
