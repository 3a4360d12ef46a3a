"""The model writes its own calibration text."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from ..observer import stage
from .network import Network

_CACHE_BYTES = 2 << 30


class _RoomyLayer(DynamicLayer):  # type: ignore[misc]
    """Appends in place. The stock layer copies the whole cache at each token, which costs more than the model does."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length, self._used = length, 0
        self._room: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        if not self._room:
            self.lazy_initialization(keys, values)
            self._room = [new.new_empty(*new.shape[:2], self._length, new.shape[3]) for new in (keys, values)]
        first, self._used = self._used, self._used + keys.shape[2]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, first : self._used] = new
        self.keys, self.values = (room[:, :, : self._used] for room in self._room)
        return self.keys, self.values


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One index a row. Several times as fast as torch.multinomial, and it overwrites its argument."""
    cumulative = probabilities.cumsum_(-1)
    points = torch.rand(len(cumulative), 1, generator=generator).to(cumulative.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points)[:, 0].clamp_(max=cumulative.shape[1] - 1)


def write_text(network: Network, openings: Sequence[Sequence[int]], length: int, generator: torch.Generator) -> Tensor:
    """Continues each opening to `length` tokens, at temperature 1."""
    tokens = torch.tensor([[*opening[: length // 2], *[-1] * length][:length] for opening in openings])
    tokens = tokens.to(network.device)
    layers, config = len(network.blocks), network.config
    shared = config.num_attention_heads // getattr(config, "num_key_value_heads", config.num_attention_heads)
    cache_bytes = 8 * layers * config.hidden_size // shared * tokens.numel()
    batches = tokens.tensor_split(min(-(-cache_bytes // _CACHE_BYTES), len(tokens)))
    argument = "cache" if "cache" in inspect.signature(network.body.forward).parameters else "past_key_values"
    with stage("Writing text", len(tokens) * (length - 1), "tokens") as advance:
        for batch in batches:
            cache = {argument: Cache(layers=[_RoomyLayer(length) for _ in range(layers)])}
            for at in range(1, length):
                hidden = network.body(batch[:, at - 1 : at], use_cache=True, **cache).last_hidden_state[:, 0]
                drawn = draw((hidden @ network.head.T).softmax(-1), generator)
                batch[:, at] = torch.where(batch[:, at] < 0, drawn, batch[:, at])
                advance(len(batch))
    return tokens
