"""The most memory and disk that running the model takes, in bytes."""

import math

from ..planning.footprints import DECODING_BYTES
from ..planning.roll.survey import BAND_WEIGHTS
from ..runtime.memory import Footprint, Memory
from . import TORCH_BYTES
from .network import Network

BATCH_TOKENS, LOGIT_ROWS = 1024, 512


def claim(memory: Memory, footprint: Footprint) -> int:
    """Refuses a cap that is too small, and gives the room under it."""
    memory.require(footprint, TORCH_BYTES)
    return memory.room(footprint, 4, TORCH_BYTES)


class Sizes:
    def __init__(self, network: Network, tokens: int) -> None:
        parameters, config = network.layers[0], network.config
        shapes = [one.shape for one in parameters if one.role.matrix]
        self._vocabulary, self._width = network.embedding.shape
        self._tokens, self._heads, self._layers = tokens, config.num_attention_heads, len(network.layers)
        self._table, self._tables = 4 * self._vocabulary * self._width, 1 + bool(network.head)
        self._hessians = [4 * shape[-1] ** 2 for shape in shapes]
        # A token passes through only some of the experts.
        reached = [one for one in parameters if not one.expert or one.expert.number < network.family.experts_used]
        self._widths = sum(sum(one.shape) for one in reached if one.role.matrix)
        self._largest = 4 * max(map(math.prod, shapes))
        self._flow = 4 * tokens * self._width
        self.block = 4 * sum(math.prod(one.shape) for one in parameters)
        head_size = getattr(config, "head_dim", None) or self._width // self._heads
        self.cache = 8 * tokens * head_size * getattr(config, "num_key_value_heads", self._heads)
        """One block's keys and values."""

    def writing(self, sequences: int) -> Footprint:
        attention = 4 * self._tokens * self._width
        size = self._tables * self._table + self.block + self.cache + 2 * attention + 12 * sequences * self._vocabulary
        return Footprint(size, "a block, with the embedding and the head,")

    def sweeping(self) -> Footprint:
        outer = self._flow + 4 * self._width**2
        head = self._table + 5 * LOGIT_ROWS * self._vocabulary + 10 * self._width**2 + 32 * BATCH_TOKENS * self._width
        block = self.block + sum(self._hessians) + max(5 * BATCH_TOKENS * self._widths, 5 * max(self._hessians) // 2)
        return Footprint(outer + max(head, block), "the head" if head > block else "a block, with its Hessians,")

    def evaluating(self, length: int) -> Footprint:
        head = 11 * self._table // 4 + 14 * length * self._vocabulary
        block = self.block + 2 * self._largest + 4 * length * self._widths
        return Footprint(
            2 * self._flow + max(head, block) + DECODING_BYTES * BAND_WEIGHTS, "the head" if head > block else "a block"
        )

    def on_disk(self, writing: bool) -> int:
        """The blocks' inputs or, before them, their keys and values; and two saved states."""
        return self._layers * max(self._flow, writing * self.cache) + 2 * (self._flow + 4 * self._width**2)
