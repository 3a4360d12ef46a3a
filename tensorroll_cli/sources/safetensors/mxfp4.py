"""gpt-oss's experts as they ship: 4-bit floats, with a power of two for each 32.

NAME_blocks is [experts, outputs, inputs / 32, 16] bytes, each two neighbouring values, the first in its low half.
NAME_scales is [experts, outputs, inputs / 32] exponents. They stand for NAME, which is [experts, inputs, outputs].
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from ...runtime.errors import InputError
from ..tensor import Decoded, Tensor, Values

_BLOCK = 32
FP4_LEVELS = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)


@dataclass(frozen=True, eq=False)
class _Blocks:
    codes: Tensor
    """With a row of bytes for each output."""
    scales: Tensor

    def read(self, outputs: range) -> tuple[Values, Values]:
        """[outputs, blocks, 16] and [outputs, blocks, 1]."""
        scales = self.scales.read(outputs)[..., None]
        return self.codes.read(outputs).reshape(*scales.shape[:2], -1), scales

    def values(self, rows: range) -> NDArray[np.float32]:
        _, outputs, count = self.scales.shape
        bands = []
        for block in range(rows.start // _BLOCK, -(-rows.stop // _BLOCK)):
            codes, scales = (array[:, block % count] for array in _expert(self, block // count))
            with np.errstate(over="ignore"):  # The scan counts what is not finite.
                bands.append(np.ldexp(FP4_LEVELS[_halves(codes)], scales.astype(np.int32) - 127).T)
        return np.ascontiguousarray(np.concatenate(bands)[rows.start % _BLOCK :][: len(rows)]).reshape(-1, outputs)

    def repacked(self, outputs: range, rows: range) -> Values:
        """A block of ggml's is its exponent, and then values i and i + 16 in byte i."""
        wanted = outputs[rows.start : rows.stop]
        codes, scales = (array[:: wanted.step] for array in self.read(range(wanted.start, wanted[-1] + 1)))
        values = _halves(codes)
        return np.concatenate([scales, values[..., :16] | values[..., 16:] << 4], axis=-1)


def _halves(codes: Values) -> Values:
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)


@lru_cache(maxsize=2)
def _expert(blocks: _Blocks, number: int) -> tuple[Values, Values]:
    """Each row of its values takes something from all of it."""
    outputs = blocks.scales.shape[1]
    return blocks.read(range(number * outputs, (number + 1) * outputs))


@dataclass(frozen=True, kw_only=True)
class Mxfp4Stack(Decoded):
    blocks: _Blocks = field(compare=False)

    def packed(self, name: str, expert: int, outputs: range) -> Tensor:
        """Those outputs of one expert, as the rows of a matrix in ggml's MXFP4, with no value changed."""
        _, height, count = self.blocks.scales.shape
        rows = range(expert * height, (expert + 1) * height)[outputs.start : outputs.stop : outputs.step]
        stride = 17 * count
        shape = len(rows), count * _BLOCK
        decode = partial(self.blocks.repacked, rows)
        return Decoded(name, "MXFP4", shape, self.path, self.offset, len(rows) * stride, stride, decode)


def _stack(name: str, codes: Tensor, scales: Tensor | None) -> Mxfp4Stack:
    if scales is None:
        raise InputError(f"{codes.name}: it is MXFP4, but has no {name}_scales; is a shard missing?")
    if (
        {codes.dtype, scales.dtype} != {"U8"}
        or len(scales.shape) != 3
        or codes.shape != (*scales.shape, 16)
        or not codes.bytes
    ):
        raise InputError(
            f"{codes.name}: it is {codes.dtype} {list(codes.shape)} with {scales.dtype} {list(scales.shape)} scales, "
            "but MXFP4 is U8 [experts, outputs, blocks, 16] with a U8 for each block; download the checkpoint again"
        )
    experts, outputs, count = scales.shape
    blocks = _Blocks(replace(codes, shape=(experts, outputs, 16 * count)), scales)
    whole = Decoded.of(replace(codes, name=name), (experts, count * _BLOCK, outputs), blocks.values)
    return Mxfp4Stack(**vars(whole), blocks=blocks)


def unpacked(stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors with each pair as one, and what became of each of the pair."""
    tensors, used = dict(stored), dict[str, str]()
    for name in (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")):
        tensors[name] = _stack(name, tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None))
        used |= dict.fromkeys((f"{name}_blocks", f"{name}_scales"), f"read as {name}")
    return tensors, used
