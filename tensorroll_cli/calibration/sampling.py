"""The model writes its own calibration text."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..runtime.observer import warn
from .devices import own_memory
from .network import Network
from .progress import SavedSteps
from .sizes import Sizes

_KINDS, _POSITIONS = ("keys", "values"), 16
_Room = dict[tuple[torch.Size, torch.Size], list[Tensor]]
_Choose = Callable[[int, Tensor], None]
"""Takes a position and its logits, and sets the next token."""


class _StoredLayer(DynamicLayer):  # type: ignore[misc]
    """A block's keys and values: in `room`, each as [sequences, heads, position, values], and by position in files.

    Blocks that share their room read the files at each step. The stock layer copies the whole cache at each token,
    which costs more than the model does.
    """

    def __init__(self, name: str, progress: SavedSteps, like: Tensor, room: _Room, shared: bool) -> None:
        """`like` has the dtype to keep them in, and an item for each position."""
        super().__init__()
        self._name, self._progress, self._like, self._room, self._shared = name, progress, like, room, shared
        self.used, self._stale = 0, True

    def get_seq_length(self) -> int:
        return self.used

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        shapes = (keys.shape, values.shape)
        if shapes not in self._room:
            self._room[shapes] = [self._like.new_empty(*shape[:2], len(self._like), shape[3]) for shape in shapes]
        for kind, room, new in zip(_KINDS, self._room[shapes], (keys, values), strict=True):
            if self._stale and self.used:
                stored = room.new_empty(min(self.used, _POSITIONS), *room[:, :, 0].shape)
                for first in range(0, self.used, _POSITIONS):
                    window = stored[: self.used - first]
                    self._progress.read(f"{self._name}-{kind}", window, offset=first * window[0].nbytes)
                    room[:, :, first : first + len(window)] = window.permute(1, 2, 0, 3)
            room[:, :, self.used] = new[:, :, 0]
            self._progress.append(f"{self._name}-{kind}", room[:, :, self.used])
        self._stale = self._shared
        keys, values = (room[:, :, : self.used + 1] for room in self._room[shapes])
        return keys, values


class _SharedKeys(TorchFunctionMode):
    """For one new token, the heads that share keys are taken as one head's queries. In BF16 that is much faster."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        given = kwargs or {}
        plain = given.get("enable_gqa") and given.get("attn_mask") is None and not given.get("is_causal")
        if function is scaled_dot_product_attention and plain and len(args) == 3 and args[0].shape[2] == 1:
            (sequences, heads, _, size), groups = args[0].shape, args[1].shape[1]
            attended = function(args[0].reshape(sequences, groups, -1, size), *args[1:], **given)
            return attended.reshape(sequences, heads, 1, -1)
        return function(*args, **given)


def whole_sums(probabilities: Tensor) -> Tensor:
    """Running sums of whole numbers in proportion. CUDA sums floats in no fixed order, but these are exact."""
    return probabilities.float().div_(probabilities.sum(-1, keepdim=True)).mul_(2.0**40).long().cumsum_(-1)


def draw(probabilities: Tensor, points: Tensor) -> Tensor:
    """One index a row, by its uniform number. It is faster than torch.multinomial, and overwrites its input."""
    cumulative = whole_sums(probabilities) if probabilities.is_cuda else probabilities.cumsum_(-1)
    wanted = (points[:, None].to(cumulative.device) * cumulative[:, -1:]).to(cumulative.dtype)
    return torch.searchsorted(cumulative, wanted)[:, 0].clamp_(max=cumulative.shape[1] - 1)


def opened_with(openings: Sequence[Sequence[int]], length: int) -> Tensor:
    """With -1 for the tokens to come."""
    return torch.tensor([[*opening[: length // 2], *[-1] * length][:length] for opening in openings])


def write_text(network: Network, tokens: Tensor, points: Tensor, progress: SavedSteps, room: int) -> bool:
    """Fills in the tokens that are to come, at temperature 1. `room` is what the host's memory has left.

    Tells whether it has also kept the stages' inputs, which saves a pass through the model.
    """
    length, sizes = tokens.shape[1], Sizes(network, tokens.numel())
    staying, staged = sizes.placed(len(tokens), room, own_memory(network.device))
    stored = _keeps_only_keys_and_values(network)
    steps = progress.steps("Writing text", length if stored else length - 1, "tokens", [tokens])

    def choose(at: int, logits: Tensor) -> None:
        drawn = draw(logits.float().softmax(-1), points[at])
        tokens[:, at + 1] = torch.where(tokens[:, at + 1] < 0, drawn, tokens[:, at + 1])

    first = next(steps, None)
    if first is not None:
        if streamed := len(network.blocks) - staying - staged:
            warn(f"{streamed} blocks do not fit in memory, and are read again for each token; --text avoids that")
        held = [network.embedding, network.head, *(name for layer in network.layers[:staying] for name in layer)]
        with network.holding(held), network.streaming(staying, staged), network.computing(), _SharedKeys():
            if stored:
                with network.recording(lambda at, states: progress.append(f"inputs-{at}", states.float())):
                    _write_with_stored_cache(network, tokens, chain([first], steps), choose, progress, staying)
            else:
                _write_with_own_cache(network, tokens, first, steps, choose)
    for layer, kind in product(range(len(network.blocks)), _KINDS):
        progress.forget(f"cache-{layer}-{kind}")
    return stored


def _keeps_only_keys_and_values(network: Network) -> bool:
    usual = (
        type(network.model).prepare_inputs_for_generation is transformers.GenerationMixin.prepare_inputs_for_generation
    )
    if not (usual and network.chained and network.model._supports_default_dynamic_cache()):
        return False
    kinds = [type(layer) for layer in DynamicCache(config=network.model.config).layers]
    return len(kinds) == len(network.blocks) and set(kinds) <= {DynamicLayer, DynamicSlidingWindowLayer}


def _write_with_stored_cache(
    network: Network, tokens: Tensor, steps: Iterator[int], choose: _Choose, progress: SavedSteps, staying: int
) -> None:
    shared, like = _Room(), tokens.new_empty(tokens.shape[1], dtype=network.dtype)
    layers = [
        _StoredLayer(f"cache-{at}", progress, like, {} if at < staying else shared, at >= staying)
        for at in range(len(network.blocks))
    ]
    cache = Cache(layers=layers)
    for at in steps:
        for layer in layers:
            layer.used = at
        logits = network.model(input_ids=tokens[:, at : at + 1], use_cache=True, cache=cache).logits[:, 0]
        if at + 1 < tokens.shape[1]:
            choose(at, logits)


def _write_with_own_cache(network: Network, tokens: Tensor, first: int, steps: Iterator[int], choose: _Choose) -> None:
    """`generate` knows each model's kind of state. A resumed run rebuilds that from the text so far."""

    def forced(written: Tensor, logits: Tensor) -> Tensor:
        at = written.shape[1] - 1
        choose(at, logits)
        next(steps, None)
        return torch.zeros_like(logits).scatter_(1, tokens[:, at + 1 : at + 2], 1)

    network.model.generation_config = transformers.GenerationConfig(
        max_length=tokens.shape[1], do_sample=False, use_cache=True
    )
    start = tokens[:, : first + 1].clone()
    network.model.generate(start, attention_mask=torch.ones_like(start), logits_processor=[forced])
