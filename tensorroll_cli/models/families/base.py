"""An architecture is its config.json, with transformers' defaults, and the tensors and keys that follow from it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from ...runtime.documents import ExternalDocument
from ...sources.gguf.header import Value
from ...targets.model import Expert, Role


@dataclass(frozen=True)
class Part:
    source: str
    name: str
    shape: tuple[int, ...]
    """As stored. The embedding and the head leave out their rows, which the checkpoint decides."""
    role: Role = Role.EXACT
    optional: bool = False
    transposed: bool = False
    order: tuple[int, ...] = ()
    layer: int | None = None
    added: float = 0
    expert: Expert | None = None


def linear(
    source: str, name: str, shape: tuple[int, int], role: Role, bias: bool, order: tuple[int, ...] = ()
) -> Iterator[Part]:
    yield Part(f"{source}.weight", f"{name}.weight", shape, role, order=order)
    if bias:
        yield Part(f"{source}.bias", f"{name}.bias", shape[:1], order=order)


class Family(ExternalDocument):
    name: ClassVar[str]
    embedding_source: ClassVar[str]
    layers_source: ClassVar[str]
    tie_word_embeddings: bool = False

    @property
    @abstractmethod
    def layers(self) -> int: ...

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    def experts(self) -> int:
        """In each layer."""
        return 0

    @abstractmethod
    def metadata(self) -> dict[str, Value]:
        """Keys under the architecture's name."""

    @abstractmethod
    def layer_parts(self) -> Iterator[Part]: ...

    @abstractmethod
    def outer_parts(self) -> Iterator[Part]: ...

    def refusal(self) -> str | None:
        """Why llama.cpp would run it differently, where other runtimes would not."""
        return None

    def constants(self) -> dict[str, tuple[float, ...]]:
        return {}

    def embedding(self) -> Part:
        return Part(self.embedding_source, "token_embd.weight", (self.width,), Role.EMBEDDING)

    def head(self) -> Part:
        return Part("lm_head.weight", "output.weight", (self.width,), Role.HEAD, optional=True)

    def body(self) -> Iterator[Part]:
        for layer in range(self.layers):
            for part in self.layer_parts():
                source = f"{self.layers_source}.{layer}.{part.source}"
                yield replace(part, source=source, name=f"blk.{layer}.{part.name}", layer=layer)
        yield from self.outer_parts()
