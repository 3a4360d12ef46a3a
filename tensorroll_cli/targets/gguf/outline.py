"""What a GGUF file's size and memory follow from, whether it has been written yet or not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...runtime.errors import InputError


class Shaped(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kept_bytes: int | None = None
    """Set for one that is never encoded."""


@dataclass(frozen=True)
class Outline:
    architecture: str
    keys: Mapping[str, object]
    """Those of its architecture, without that prefix."""
    tensors: Sequence[Shaped]

    @classmethod
    def of(cls, metadata: Mapping[str, object], tensors: Sequence[Shaped]) -> "Outline":
        prefix = f"{(name := str(metadata.get('general.architecture')))}."
        return cls(name, {key[len(prefix) :]: one for key, one in metadata.items() if key.startswith(prefix)}, tensors)

    def by_layer(self, key: str, usual: int = 0) -> list[int]:
        value, layers = self.keys.get(key, usual), self.layers
        return [
            self._whole(key, one) for one in (value * layers if isinstance(value, list) else [value] * layers)[:layers]
        ]

    def number(self, key: str, usual: int = 0) -> int:
        """The largest, where each layer has its own."""
        value = self.keys.get(key, usual)
        return max((self._whole(key, one) for one in (value if isinstance(value, list) else [value])), default=usual)

    def _whole(self, key: str, value: object) -> int:
        if not isinstance(value, int) or value < 0:
            raise InputError(f"{self.architecture}.{key} is not a whole number; convert the model again")
        return int(value)

    @property
    def layers(self) -> int:
        return min(self.number("block_count"), len(self.tensors))
