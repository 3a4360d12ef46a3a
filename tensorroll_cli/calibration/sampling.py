"""The model writes its own calibration text."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from ..runtime.observer import warn
from .network import Network
from .progress import Progress
from .sizes import Sizes


class _StoredLayer(DynamicLayer):  # type: ignore[misc]
    """A block's keys and values, as [position, 2, sequences, heads, head size], in a file and in `room`.

    Blocks that share their room read the file at each step. The stock layer copies the whole cache at each token,
    which costs more than the model does.
    """

    def __init__(self, name: str, progress: Progress, length: int, room: list[Tensor], shared: bool) -> None:
        super().__init__()
        self._name, self._progress, self._length, self._room, self._shared = name, progress, length, room, shared
        self.used, self._stale = 0, True

    def get_seq_length(self) -> int:
        return self.used

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        new = torch.stack([keys, values])[:, :, :, 0]
        if not self._room:
            self._room.append(new.new_empty(self._length, *new.shape))
        room = self._room[0]
        if self._stale and self.used:
            self._progress.read(self._name, room[: self.used])
        room[self.used], self._stale = new, self._shared
        self._progress.append(self._name, new)
        keys, values = room[: self.used + 1].permute(1, 2, 3, 0, 4)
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
    names, shared = [f"cache-{layer}" for layer in range(len(network.blocks))], list[Tensor]()
    layers = [
        _StoredLayer(name, progress, length, [] if at < staying else shared, at >= staying)
        for at, name in enumerate(names)
    ]
    cache, head = Cache(layers=layers), None
    with ExitStack() as held:
        for at in progress.steps("Writing text", length - 1, "tokens", [tokens]):
            if head is None:
                head = _bring(network, staying, held)
            for layer in layers:
                layer.used = at
            hidden = network.body(tokens[:, at : at + 1], use_cache=True, cache=cache).last_hidden_state[:, 0]
            drawn = draw((hidden @ head.T).softmax(-1), points[at])
            tokens[:, at + 1] = torch.where(tokens[:, at + 1] < 0, drawn, tokens[:, at + 1])
    for name in names:
        progress.forget(name)


def _bring(network: Network, staying: int, held: ExitStack) -> Tensor:
    """The head. The blocks that do not stay are read as they are reached."""
    if streamed := len(network.blocks) - staying:
        warn(f"{streamed} blocks do not fit in memory, and are read again for each token; --text avoids that")
    held.enter_context(network.holding([network.embedding, *(s for own in network.layers[:staying] for s in own)]))
    for block, own in list(zip(network.blocks, network.layers, strict=True))[staying:]:
        held.enter_context(block.register_forward_pre_hook(lambda *_, own=own: network.load(own)))
        held.enter_context(block.register_forward_hook(lambda *_, own=own: network.load(own, present=False)))
    embedding: Tensor = network.body.get_input_embeddings().weight
    return network.read(network.head) if network.head else embedding
