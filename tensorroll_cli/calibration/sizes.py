"""The most memory and disk that running the model takes, in bytes."""

import math
from collections.abc import Iterable
from typing import Any

from ..planning.footprints import DECODING_BYTES
from ..planning.roll.survey import BAND_WEIGHTS
from ..runtime.memory import Footprint, Memory
from ..sources.scan import CHUNK_WEIGHTS
from ..statistics.file import rank_for, stored_bytes
from . import TORCH_BYTES
from .network import Network
from .products import Stack
from .sums import keeps_vectors

BATCH_TOKENS, LOGIT_ROWS = 1024, 512
HEAD_ROWS = 512
"""Of a window of the vocabulary, in scoring."""
_PROBED_TOKENS = 24
_USUAL_EXPERTS = 8
SHARED_TOKENS = 256
"""Tokens of its layer that each expert is shown, beside its own."""


def claim(memory: Memory, footprint: Footprint) -> int:
    """Refuses a cap that is too small, and gives the room under it."""
    memory.require(footprint, TORCH_BYTES)
    return memory.room(footprint, 4, TORCH_BYTES)


def _most(config: Any, name: str) -> int:
    """Some configs have a value for each layer."""
    values = [
        getattr(layer, name, 0) or 0 for layer in (config.per_layer_config if config.is_heterogeneous else [config])
    ]
    return int(max(max(value) if isinstance(value, list) else value for value in values))


def _used(stack: Stack, config: Any) -> int:
    """A token passes through only some of the experts."""
    return min(stack.length, _most(config, "num_experts_per_tok") or _USUAL_EXPERTS)


def tokens_through(stack: Stack, config: Any, tokens: int) -> int:
    """For one of its matrices, on average."""
    return (
        tokens if stack.length == 1 else tokens * _used(stack, config) // stack.length + min(tokens, 2 * SHARED_TOKENS)
    )


def _finishing_bytes(columns: int, rank: int | None, dense: bool) -> int:
    """What it takes to turn a sum into statistics, and to write those."""
    return 10 * columns**2 * dense + (28 * columns * (rank + 64) + 64 * rank**2 if rank else 0)


class Sizes:
    def __init__(self, network: Network, tokens: int) -> None:
        """Weights are counted in values."""
        config, shapes = network.config, network.shapes
        self._vocabulary, self._width = shapes[network.embedding]
        self._tokens, self._stages, self._layers = tokens, len(network.stages), len(network.layers)
        tied = network.weights.sources(network.embedding) == network.weights.sources(network.head)
        self._table, self._tables = self._vocabulary * self._width, 2 - tied
        self._what = "a block" if network.chained else "the whole model, whose blocks cannot run apart"
        self._flow, self._item = 4 * tokens * self._width, network.dtype.itemsize
        self._rounds = network.dtype.itemsize < 4 and network.weights.sources(network.embedding)[0].dtype != "BF16"

        def size(names: Iterable[str]) -> int:
            return sum(math.prod(shapes[name]) for name in names)

        def stacks(names: Iterable[str]) -> list[Stack]:
            """Before `trace`, a parameter with several axes is taken to be matrices of its last two."""
            wide = [(name, shapes[name]) for name in names if len(shapes[name]) > 1]
            return [network.stacks.get(name) or Stack(math.prod(s[:-2]), (s[-2], s[-1])) for name, s in wide]

        table = Stack(1, (self._vocabulary, self._width))
        matrices = [table] * self._tables + stacks(name for layer in network.layers for name in layer)
        self.statistics_bytes = sum(stack.length * stored_bytes(stack.shape, stack.rank) for stack in matrices)
        self._block, self._resident = max(map(size, network.layers)), 4 * size(network.resident)
        largest = max((stage.held for stage in network.stages), key=size)
        self._stage, self._sums, self._finishing, self._widths = size(largest), 0, 0, 0
        for stack in stacks(largest):
            columns, through = stack.shape[1], tokens_through(stack, config, tokens)
            dense = not keeps_vectors(columns, stack.rank, through)
            self._sums += stack.length * columns * (4 * columns if dense else 2 * through)
            self._finishing = max(self._finishing, _finishing_bytes(columns, stack.rank, dense))
            self._widths += sum(stack.shape) * _used(stack, config)
        self._largest = max((size([name]) for name in largest), default=0)
        # Joining several tensors into one, such as experts, holds both for a moment.
        self._joining = max((size([name]) for name in largest if not network.weights.sole_source(name)), default=0)
        heads = _most(config, "num_attention_heads") or 1
        head_size = _most(config, "head_dim") or self._width // heads
        self._cache = 2 * self._item * tokens * head_size * (_most(config, "num_key_value_heads") or heads)
        """One block's keys and values, in bytes."""

    def tracing(self) -> Footprint:
        head, block = self._table, self._block + self._joining
        size = self._resident + 4 * max(head, block) + 8 * CHUNK_WEIGHTS + 12 * _PROBED_TOKENS * self._vocabulary
        return Footprint(size, f"{'the embedding' if head > block else 'a block'}, in F32,")

    def writing(self, sequences: int) -> Footprint:
        weights = self._item * (self._tables * self._table + self._block + self._joining)
        working = 2 * self._item * self._tokens * self._width + sequences * (14 * self._vocabulary + 8 * self._widths)
        return Footprint(self._resident + weights + self._cache + working, "a block, with the embedding and the head,")

    def placed(self, sequences: int, host: int, device: int | None) -> tuple[int, int]:
        """While text is written: how many blocks stay on the device, and how many more wait in the host's memory."""
        block, least = self._item * self._block, self.writing(sequences).bytes
        spare = (host if device is None else device * 7 // 8) - least
        staying = min(max(spare // (block + self._cache), 0), self._layers)
        return staying, 0 if device is None else min(max((host - least) // block, 0), self._layers - staying)

    def sweeping(self) -> Footprint:
        outer = self._resident + self._flow + 4 * self._width**2
        ending = _finishing_bytes(self._width, rank_for((self._vocabulary, self._width), expert=False), True)
        logits = (5 if self._item == 4 else 7) * LOGIT_ROWS * self._vocabulary
        head = (self._item + 4 * self._rounds) * self._table + logits + ending + 32 * BATCH_TOKENS * self._width
        working = (
            5 * BATCH_TOKENS * self._widths,
            self._finishing + 8 * self._rounds * self._largest,
            self._item * self._joining,
        )
        block = self._item * self._stage + self._sums + max(working)
        return Footprint(outer + max(head, block), "the head" if head > block else f"{self._what}, with its Hessians,")

    def evaluating(self, length: int) -> Footprint:
        head = 5 * self._table + 12 * self._tokens * HEAD_ROWS
        block = 4 * (self._stage + 2 * self._largest + length * self._widths)
        size = self._resident + 3 * self._flow + max(head, block) + DECODING_BYTES * BAND_WEIGHTS
        return Footprint(size, "the head" if head > block else self._what)

    def on_disk(self, writing: bool) -> int:
        """The blocks' inputs, their keys and values, and two saved states."""
        kept = self._stages * self._flow + writing * self._layers * self._cache
        return kept + 2 * (self._flow + 4 * self._width * self._width)
