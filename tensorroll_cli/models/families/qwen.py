"""Qwen2, Qwen3 and Qwen3-VL's text: Llama with rows left in their order, and biases or norms on queries and keys."""

from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from ...runtime.documents import ExternalDocument
from ..parameters import Part
from .base import Settings
from .llama import Llama


class _Qwen(Llama):
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")

    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool | None = False
    sliding_window: int | None = 4096
    max_window_layers: int | None = 28
    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, config: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in config.items() if key != "mlp_bias"}

    @property
    def window(self) -> int | None:
        """Of the layers that slide, if any do."""
        window = self.sliding_window if self.use_sliding_window else None
        if self.experts:  # A mixture reads neither of the other keys.
            slides = True
        elif self.layer_types is None:
            slides = (self.max_window_layers or 0) < self.layers
        else:
            slides = "sliding_attention" in self.layer_types
        return window if slides and window and window < self.max_position_embeddings else None

    def refusal(self) -> str | None:
        if window := self.window:
            return f"use_sliding_window gives layers a window of {window}, and llama.cpp's {self.name} has none"
        return super().refusal()

    def rotary_order(self) -> tuple[int, ...]:
        return ()

    def mlx_refusal(self) -> str | None:
        if cause := super().mlx_refusal():
            return cause
        if self.window:
            return "it has no sliding window in this architecture"
        return None


class Qwen2(_Qwen):
    name: ClassVar[str] = "qwen2"

    @property
    def qkv_bias(self) -> bool:
        return True

    @property
    def output_bias(self) -> bool:
        return False

    @model_validator(mode="after")
    def _heads_fill_the_width(self) -> Self:
        if self.head_size * self.num_attention_heads != self.hidden_size:
            raise ValueError("llama.cpp's qwen2 needs head_dim to be hidden_size over num_attention_heads")
        return self


class Qwen3(_Qwen):
    name: ClassVar[str] = "qwen3"
    llama_cpp_classifies: ClassVar[bool] = True

    head_dim: PositiveInt | None = 128
    attention_bias: Literal[False] = False

    def layer_parts(self, layer: int) -> Iterator[Part]:
        yield from super().layer_parts(layer)
        yield from self.query_key_norms()


class MultiAxis(Qwen3):
    """Its rotary pairs are shared out among time, height and width. In text, all three are the token's position."""

    usual_sections: ClassVar[tuple[int, int, int]]

    def settings(self) -> Settings:
        return super().settings() | {"rope.dimension_sections": [*(self.rope.mrope_section or self.usual_sections), 0]}


class _Vision(ExternalDocument):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Qwen3Vl(MultiAxis):
    name: ClassVar[str] = "qwen3vl"
    usual_theta: ClassVar[float] = 5e5
    usual_sections: ClassVar[tuple[int, int, int]] = (24, 20, 20)
    mlx_model_type: ClassVar[str | None] = "qwen3"

    max_position_embeddings: PositiveInt = 128000
    vision_config: _Vision | None = None

    def settings(self) -> Settings:
        """So many layers are given features of an image, when an mmproj file is loaded too."""
        fed = self.vision_config.deepstack_visual_indexes if self.vision_config else ()
        return super().settings() | {"n_deepstack_layers": len(fed)}
