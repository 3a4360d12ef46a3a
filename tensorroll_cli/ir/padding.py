"""The pass that makes a packed GEMM's k a multiple of the back end's tile, and a count of any padding."""

import math
from collections.abc import Mapping, Sequence

from ..runtime.sizes import rounded
from .ops import AnyOp
from .ops.data import Emit, Gemm, Quantize
from .ops.layout import LayoutStep, Pad, PadParams, Reshape, Transpose
from .values import ValueType


def pad_gemm_operands(ops: Sequence[AnyOp], types: Mapping[str, ValueType], tile: int) -> list[AnyOp]:
    """Pads the weights with zero blocks, once for all GEMMs that see them alike, and the activations with zeros.

    Only GEMMs read padded values, so the padding never reaches an artifact.
    """
    makers = {op.outputs[0]: op for op in ops}
    padded: dict[tuple[str, PadParams], str] = {}
    names = set(makers)
    absorbed: set[str] = set()
    rewritten: list[AnyOp] = []

    def pad(name: str, axis: int, length: int, absorb_layout: bool) -> str:
        """With `absorb_layout`, the PAD also does the reshapes and transposes that led to the value."""
        layout: list[LayoutStep] = []
        while absorb_layout:
            maker = makers[name]
            if not isinstance(maker, Reshape | Transpose):
                break
            absorbed.add(name)
            layout.insert(0, maker.params)
            name = maker.inputs[0]
        key = name, PadParams(layout=tuple(layout), axis=axis, length=length)
        if key not in padded:
            output = f"{name}:padded"
            while output in names:
                output += "'"
            padded[key] = output
            names.add(output)
            rewritten.append(Pad(inputs=(name,), outputs=(output,), params=key[1]))
        return padded[key]

    for op in ops:
        if isinstance(op, Gemm):
            packed = op.packed_operand([types[name] for name in op.inputs])
            k = types[op.inputs[1]].shape[0]
            if packed is not None and k % tile:
                length = rounded(k, tile)
                inputs = pad(op.inputs[0], -1, length, packed == 0), pad(op.inputs[1], 0, length, packed == 1)
                op = op.model_copy(update={"inputs": inputs})
        rewritten.append(op)
    return _without_unused(rewritten, absorbed)


def zeros_added(ops: Sequence[AnyOp], types: Mapping[str, ValueType]) -> dict[str, int]:
    """For each value that was padded, and then only quantized and stored: how many of its values are padding."""
    zeros = dict[str, int]()
    for op in ops:
        if isinstance(op, Pad) and not op.params.inverse:
            zeros[op.outputs[0]] = math.prod(types[op.outputs[0]].shape) - math.prod(types[op.inputs[0]].shape)
        elif isinstance(op, Quantize | Emit) and op.inputs[0] in zeros:
            zeros[op.outputs[0]] = zeros[op.inputs[0]]
    return zeros


def _without_unused(ops: Sequence[AnyOp], candidates: set[str]) -> list[AnyOp]:
    kept = []
    used: set[str] = set()
    for op in reversed(ops):
        if op.outputs[0] in used or op.outputs[0] not in candidates:
            kept.append(op)
            used.update(op.inputs)
    return kept[::-1]
