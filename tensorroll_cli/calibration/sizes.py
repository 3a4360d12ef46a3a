"""The most memory and disk that running the model takes, in bytes."""

import math
from collections.abc import Iterable
from typing import Any

from ..planning.footprints import DECODING_BYTES
from ..planning.roll.survey import BAND_WEIGHTS
from ..runtime.memory import Footprint, Memory
from . import TORCH_BYTES
from .network import Network
from .products import Stack

BATCH_TOKENS, LOGIT_ROWS = 1024, 512
_USUAL_EXPERTS = 8


def claim(memory: Memory, footprint: Footprint) -> int:
    """Refuses a cap that is too small, and gives the room under it."""
    memory.require(footprint, TORCH_BYTES)
    return memory.room(footprint, 4, TORCH_BYTES)


def _most(config: Any, name: str) -> int:
    """Some configs have a value for each layer."""
    values = [getattr(own, name, 0) or 0 for own in (config.per_layer_config if config.is_heterogeneous else [config])]
    return int(max(max(value) if isinstance(value, list) else value for value in values))


class Sizes:
    def __init__(self, network: Network, tokens: int) -> None:
        config, shapes = network.config, network.shapes
        self._vocabulary, self._width = shapes[network.embedding]
        self._tokens, self._stages, self._layers = tokens, len(network.stages), len(network.layers)
        tied = network.weights.sources(network.embedding) == network.weights.sources(network.head)
        self._table, self._tables = 4 * self._vocabulary * self._width, 2 - tied
        self._what = "a block" if network.chained else "the whole model, whose blocks cannot run apart"
        self._flow = 4 * tokens * self._width

        def size(names: Iterable[str]) -> int:
            return 4 * sum(math.prod(shapes[name]) for name in names)

        def stacks(names: Iterable[str]) -> list[Stack]:
            """Before `trace`, a parameter with several axes is taken to be matrices of its last two."""
            wide = [(name, shape) for name in names if len(shape := shapes[name]) > 1]
            return [network.stacks.get(name) or Stack(math.prod(s[:-2]), (s[-2], s[-1])) for name, s in wide]

        self.block, self._resident = max(map(size, network.layers)), size(network.resident)
        largest = max((stage.held for stage in network.stages), key=size)
        self._stage, held = size(largest), stacks(largest)
        self._hessians = [4 * one.shape[1] ** 2 for one in held for _ in range(one.length)] or [0]
        # A token passes through only some of the experts.
        used = _most(config, "num_experts_per_tok") or _USUAL_EXPERTS
        self._widths = sum(sum(one.shape) * min(one.length, used) for one in held)
        self._largest = max((size([name]) for name in largest), default=0)
        heads = _most(config, "num_attention_heads") or 1
        head_size = _most(config, "head_dim") or self._width // heads
        self.cache = 8 * tokens * head_size * (_most(config, "num_key_value_heads") or heads)
        """One block's keys and values."""

    def writing(self, sequences: int) -> Footprint:
        attention = 4 * self._tokens * self._width
        size = self._tables * self._table + self.block + self.cache + 2 * attention + 12 * sequences * self._vocabulary
        return Footprint(size + self._resident + self._largest, "a block, with the embedding and the head,")

    def sweeping(self) -> Footprint:
        outer = self._resident + self._flow + 4 * self._width**2
        head = self._table + 5 * LOGIT_ROWS * self._vocabulary + 10 * self._width**2 + 32 * BATCH_TOKENS * self._width
        working = max(5 * BATCH_TOKENS * self._widths, 5 * max(self._hessians) // 2, self._largest)
        block = self._stage + sum(self._hessians) + working
        return Footprint(outer + max(head, block), "the head" if head > block else f"{self._what}, with its Hessians,")

    def evaluating(self, length: int) -> Footprint:
        head = 11 * self._table // 4 + 14 * length * self._vocabulary
        block = self._stage + 2 * self._largest + 4 * length * self._widths
        size = self._resident + 2 * self._flow + max(head, block) + DECODING_BYTES * BAND_WEIGHTS
        return Footprint(size, "the head" if head > block else self._what)

    def on_disk(self, writing: bool) -> int:
        """The blocks' inputs or, before them, their keys and values; and two saved states."""
        kept = max(self._stages * self._flow, writing * self._layers * self.cache)
        return kept + 2 * (self._flow + 4 * self._width * self._width)
