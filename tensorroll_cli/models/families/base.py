"""A family is its config.json, with transformers' defaults, and the parts and settings that follow from it."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveInt, field_validator

from ...runtime.documents import ExternalDocument, within_32_bits
from ...sources.tensor import Tensor
from ..parameters import DOWN, EMBEDDING, GATE, HEAD, UP, Expert, Part, Role, View
from ..steps import reordering_rows
from .mlx_traits import MlxTraits

Settings = dict[str, str | bool | int | float | list[int] | list[bool]]


def linear(
    name: str, standard: str, shape: tuple[int, int], role: Role, bias: bool, order: tuple[int, ...] = ()
) -> Iterator[Part]:
    yield Part(f"{name}.weight", f"{standard}.weight", shape, role, steps=reordering_rows(order))
    if bias:
        yield Part(f"{name}.bias", f"{standard}.bias", shape[:1], steps=reordering_rows(order))


def gated(name: str, suffix: str, width: int, inner: int, bias: bool = False) -> Iterator[Part]:
    """The three matrices of a feed-forward block. `suffix` ends their standard names."""
    yield from linear(f"{name}.gate_proj", f"ffn_gate{suffix}", (inner, width), GATE, bias)
    yield from linear(f"{name}.up_proj", f"ffn_up{suffix}", (inner, width), UP, bias)
    yield from linear(f"{name}.down_proj", f"ffn_down{suffix}", (width, inner), DOWN, bias)


def stacked(name: str, standard: str, shape: tuple[int, int], role: Role, count: int) -> Iterator[Part]:
    """Matrices that the standard spelling holds as one tensor. A `#` in `name` stands for the number of each."""
    for number in range(count):
        yield Part(
            f"{name.replace('#', str(number))}.weight", f"{standard}.weight", shape, role, expert=Expert(number, count)
        )


class Family(MlxTraits, ExternalDocument):
    name: ClassVar[str]
    """Its standard name, which relatives may share."""
    embedding_source: ClassVar[str]
    layers_source: ClassVar[str]
    model_prefix: ClassVar[str] = "model."
    """Where transformers' causal model has all but its head."""
    unlike_linear: ClassVar[str] = ""
    """What holds its matrices in torch, if that is nothing like a Linear module."""
    spare: ClassVar[Mapping[str, str]] = {}
    """Patterns for the tensors that its checkpoints have beside its parts, and what each is."""
    implied: ClassVar[Mapping[str, str]] = {}
    """Settings that transformers takes for granted and does not save, but vLLM must be told."""
    visible_tokens: ClassVar[tuple[str, ...]] = ()
    """Special tokens that are part of its answers."""
    width_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of its config that may count the units of a feed-forward block."""
    llama_cpp_classifies: ClassVar[bool] = False
    """Whether llama.cpp has a place for a classification head."""
    llama_cpp_tokenizer: ClassVar[str | None] = None
    """The name of a tokenizer that llama.cpp has for it, which follows the merges and not the scores."""
    llama_cpp_period: ClassVar[int | None] = None
    """Where llama.cpp slides its attention: every so many layers one is full, unless a setting says otherwise."""
    vllm_aliases: ClassVar[Mapping[str, str]] = {}
    """The levels of its modules' names that vLLM calls something else."""

    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    tie_word_embeddings: bool = False

    _numbers = field_validator("*")(within_32_bits)

    @classmethod
    def bare_name(cls, name: str) -> str:
        """Without the prefixes that depend on which class saved the model."""
        return re.sub(r"^((model|language_model|transformer|_orig_mod|module)\.)+", "", name)

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, View]:
        """The parts that were saved within other tensors."""
        return {}

    @property
    def architecture(self) -> str:
        """Its name, unless its settings make it a relative."""
        return self.name

    @property
    def dense_layers(self) -> int:
        """How many layers come before the first with experts."""
        return 0

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def experts(self) -> int:
        """How many each layer has."""
        return 0

    @abstractmethod
    def settings(self) -> Settings:
        """The keys of a GGUF file, without the architecture's name before them."""

    @abstractmethod
    def layer_parts(self, layer: int) -> Iterator[Part]: ...

    @abstractmethod
    def outer_parts(self) -> Iterator[Part]: ...

    def refusal(self) -> str | None:
        """Why llama.cpp would run it differently, where other runtimes would not."""
        return None

    def divides_among(self, devices: int) -> bool:
        """Whether its heads of attention can be shared out evenly among that many devices."""
        return True

    def norm_before(self, part: Part) -> str | None:
        """The standard name of the norm, in its layer, whose output it reads."""
        return part.role.norm

    def constants(self) -> dict[str, tuple[float, ...]]:
        """Tables that follow from the config, by standard name."""
        return {}

    def embedding(self) -> Part:
        """Its shape, and the head's, leave out the rows, which the checkpoint decides."""
        return Part(self.embedding_source, "token_embd.weight", (self.hidden_size,), EMBEDDING)

    def head(self) -> Part:
        return Part("lm_head.weight", "output.weight", (self.hidden_size,), HEAD)

    def body(self) -> Iterator[Part]:
        for layer in range(self.layers):
            for part in self.layer_parts(layer):
                name = f"{self.layers_source}.{layer}.{part.name}"
                standard = f"blk.{layer}.{part.standard_name}"
                yield replace(part, name=name, standard_name=standard, layer=layer)
        yield from self.outer_parts()
