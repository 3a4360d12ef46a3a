"""A format with no kernels: a block is twelve signed bytes and their scale."""

import numpy as np

from tensorroll_cli.formats.kernels import Encoded
from tensorroll_cli.formats.protocol import RowFormat
from tensorroll_cli.sources.tensor import widened

BLOCK = np.dtype([("codes", "i1", 12), ("scale", "<f4")])


class Dozen(RowFormat):
    def encode(self, kernels, values, importance=None):
        groups = widened(values).reshape(len(values), -1, 12)
        blocks = np.empty(groups.shape[:2], BLOCK)
        blocks["scale"] = np.abs(groups).max(2) / 127 + 1e-30
        blocks["codes"] = np.round(groups / blocks["scale"][..., None])
        blocks = blocks.view(np.uint8)
        errors = self.decode(kernels, blocks) - widened(values)
        return Encoded(blocks, (np.square(errors, dtype=np.float64) * (1 if importance is None else importance)).sum(1))

    def decode(self, kernels, blocks):
        blocks = blocks.view(BLOCK)
        return (blocks["codes"] * blocks["scale"][..., None]).reshape(len(blocks), -1)


DOZEN = Dozen("DOZEN", 12, BLOCK.itemsize, 1e30)
