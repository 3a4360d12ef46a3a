"""What a GGUF file's size and memory follow from, whether it has been written yet or not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

from ...runtime.errors import InputError


class TensorOutline(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kept_bytes: int | None = None
    """Set for one that is never encoded."""


@dataclass(frozen=True)
class Outline:
    architecture: str
    keys: Mapping[str, object]
    """Those of its architecture, without that prefix."""
    tensors: Sequence[TensorOutline]

    @classmethod
    def of(cls, metadata: Mapping[str, object], tensors: Sequence[TensorOutline]) -> "Outline":
        architecture = str(metadata.get("general.architecture"))
        prefix = f"{architecture}."
        keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        return cls(architecture, keys, tensors)

    def is_by_layer(self, key: str) -> bool:
        """A family gives such values as a list, and a file as a tuple or, if each is a byte, as bytes."""
        return isinstance(self.keys.get(key), list | tuple | bytes)

    def by_layer(self, key: str, usual: int = 0) -> list[int]:
        return list(islice(cycle(self._values(key, usual)), self.layers))

    def number(self, key: str, usual: int = 0) -> int:
        """The largest, where each layer has its own."""
        return max(self._values(key, usual))

    def _values(self, key: str, usual: int) -> list[int]:
        value = self.keys.get(key, usual)
        values = value if isinstance(value, list | tuple | bytes) else [value]
        return [self._whole(key, item) for item in values] or [usual]

    def _whole(self, key: str, value: object) -> int:
        if not isinstance(value, int) or value < 0:
            raise InputError(f"{self.architecture}.{key} is not a whole number; convert the model again")
        return int(value)

    @property
    def layers(self) -> int:
        return min(self.number("block_count"), len(self.tensors))
