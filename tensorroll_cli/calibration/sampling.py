"""The model writes its own calibration text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..runtime.observer import warn
from .network import Network
from .progress import Progress
from .sizes import Sizes

_Room = dict[torch.Size, Tensor]
_Choose = Callable[[int, Tensor], None]
"""Takes a position and its logits, and sets the next token."""


class _StoredLayer(DynamicLayer):  # type: ignore[misc]
    """A block's keys and values, side by side as [position, sequences, values], in a file and in `room`.

    Blocks that share their room read the file at each step. The stock layer copies the whole cache at each token,
    which costs more than the model does.
    """

    def __init__(self, name: str, progress: Progress, length: int, room: _Room, shared: bool) -> None:
        super().__init__()
        self._name, self._progress, self._length, self._room, self._shared = name, progress, length, room, shared
        self.used, self._stale = 0, True

    def get_seq_length(self) -> int:
        return self.used

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        new = torch.cat([keys.flatten(1), values.flatten(1)], 1)
        if new.shape not in self._room:
            self._room[new.shape] = new.new_empty(self._length, *new.shape)
        room = self._room[new.shape]
        if self._stale and self.used:
            self._progress.read(self._name, room[: self.used])
        room[self.used], self._stale = new, self._shared
        self._progress.append(self._name, new)
        halves = room[: self.used + 1].tensor_split([keys[0].numel()], 2)
        keys, values = (half.view(*half.shape[:2], keys.shape[1], -1).permute(1, 2, 0, 3) for half in halves)
        return keys, values


def draw(probabilities: Tensor, points: Tensor) -> Tensor:
    """One index a row, by its uniform number. It is faster than torch.multinomial, and overwrites its input."""
    cumulative = probabilities.cumsum_(-1)
    wanted = points[:, None].to(cumulative.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, wanted)[:, 0].clamp_(max=cumulative.shape[1] - 1)


def opened_with(openings: Sequence[Sequence[int]], length: int) -> Tensor:
    """With -1 for the tokens to come."""
    return torch.tensor([[*opening[: length // 2], *[-1] * length][:length] for opening in openings])


def write_text(network: Network, tokens: Tensor, points: Tensor, progress: Progress, spare_bytes: int) -> None:
    """Fills in the tokens that are to come, at temperature 1. As many blocks stay in memory as `spare_bytes` hold."""
    length, sizes = tokens.shape[1], Sizes(network, tokens.numel())
    staying = min(spare_bytes // (sizes.block + sizes.cache), len(network.blocks))
    steps = progress.steps("Writing text", length - 1, "tokens", [tokens])

    def choose(at: int, logits: Tensor) -> None:
        drawn = draw(logits.softmax(-1), points[at])
        tokens[:, at + 1] = torch.where(tokens[:, at + 1] < 0, drawn, tokens[:, at + 1])

    if (first := next(steps, None)) is not None:
        if streamed := len(network.blocks) - staying:
            warn(f"{streamed} blocks do not fit in memory, and are read again for each token; --text avoids that")
        held = [network.embedding, network.head, *(name for own in network.layers[:staying] for name in own)]
        with network.holding(held), network.streaming(staying):
            if _keeps_only_keys_and_values(network):
                _write_with_stored_cache(network, tokens, chain([first], steps), choose, progress, staying)
            else:
                _write_with_own_cache(network, tokens, first, steps, choose)
    for layer in range(len(network.blocks)):
        progress.forget(f"cache-{layer}")


def _keeps_only_keys_and_values(network: Network) -> bool:
    usual = (
        type(network.model).prepare_inputs_for_generation is transformers.GenerationMixin.prepare_inputs_for_generation
    )
    if not (usual and network.chained and network.model._supports_default_dynamic_cache()):
        return False
    kinds = [type(layer) for layer in DynamicCache(config=network.model.config).layers]
    return len(kinds) == len(network.blocks) and set(kinds) <= {DynamicLayer, DynamicSlidingWindowLayer}


def _write_with_stored_cache(
    network: Network, tokens: Tensor, steps: Iterator[int], choose: _Choose, progress: Progress, staying: int
) -> None:
    shared = _Room()
    layers = [
        _StoredLayer(f"cache-{at}", progress, tokens.shape[1], {} if at < staying else shared, at >= staying)
        for at in range(len(network.blocks))
    ]
    cache = Cache(layers=layers)
    for at in steps:
        for layer in layers:
            layer.used = at
        choose(at, network.model(input_ids=tokens[:, at : at + 1], use_cache=True, cache=cache).logits[:, 0])


def _write_with_own_cache(network: Network, tokens: Tensor, first: int, steps: Iterator[int], choose: _Choose) -> None:
    """`generate` knows each model's kind of state. A resumed run rebuilds that from the text so far."""

    def forced(written: Tensor, logits: Tensor) -> Tensor:
        choose(at := written.shape[1] - 1, logits)
        next(steps, None)
        return torch.zeros_like(logits).scatter_(1, tokens[:, at + 1 : at + 2], 1)

    network.model.generation_config = transformers.GenerationConfig(
        max_length=tokens.shape[1], do_sample=False, use_cache=True
    )
    start = tokens[:, : first + 1].clone()
    network.model.generate(start, attention_mask=torch.ones_like(start), logits_processor=[forced])
