"""Gemma 3's text model: norms that store their gain less 1, and local attention between the global layers."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt, model_validator

from ...runtime.documents import ExternalDocument
from ..parameters import Part
from ..steps import Raised
from .base import Settings
from .llama import Llama
from .mlx_traits import Config

_USUAL_PERIOD = 6
_LAYERS_OF_27B = 62


class _LocalRope(ExternalDocument):
    rope_type: Literal["default"] = "default"
    rope_theta: PositiveFloat | None = None


class Gemma3(Llama):
    name: ClassVar[str] = "gemma3"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear")
    usual_theta: ClassVar[float] = 1e6
    llama_cpp_period: ClassVar[int | None] = _USUAL_PERIOD
    # mlx-lm has transformers read its config too, which takes no 256.0 for 256.
    mlx_verbatim: ClassVar[tuple[str, ...]] = ("query_pre_attn_scalar",)

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = _USUAL_PERIOD
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] | None = None
    rope_local_base_freq: PositiveFloat = 1e4
    local_rope: _LocalRope | None = None
    hidden_activation: Literal["gelu_pytorch_tanh", "gelu_new"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_layer_type(cls, config: dict[str, object]) -> dict[str, object]:
        """Gemma reads `hidden_activation`, and never `hidden_act`."""
        config = {key: value for key, value in config.items() if key != "hidden_act"}
        ropes = config.get("rope_parameters")
        if isinstance(ropes, dict):
            config |= {"rope_parameters": ropes.get("full_attention"), "local_rope": ropes.get("sliding_attention")}
        return config

    def refusal(self) -> str | None:
        scalar = self.hidden_size // self.num_attention_heads if self.layers == _LAYERS_OF_27B else self.head_size
        if self.query_pre_attn_scalar != scalar:
            return f"llama.cpp's gemma3 needs query_pre_attn_scalar to be {scalar} in a model of this shape"
        if self.uneven:
            return "llama.cpp's gemma3 needs layer_types to have full attention at even intervals"
        return None

    @property
    def uneven(self) -> bool:
        """Whether layer_types says something else than the period does."""
        kinds = self.layer_types or ()
        period = self.period
        return any((kind == "full_attention") != (number % period == 0) for number, kind in enumerate(kinds, 1))

    @property
    def period(self) -> int:
        """The last of every so many layers attends to everything."""
        if self.layer_types is None:
            return self.sliding_window_pattern
        if "full_attention" in self.layer_types:
            return self.layer_types.index("full_attention") + 1
        return max(self.layers + 1, _USUAL_PERIOD)

    @property
    def local_theta(self) -> float:
        return (self.local_rope or _LocalRope()).rope_theta or self.rope_local_base_freq

    def rotary_order(self) -> tuple[int, ...]:
        return ()

    def settings(self) -> Settings:
        keys = super().settings()
        if self.sliding_window and self.period > 1:
            keys["attention.sliding_window"] = self.sliding_window
            keys["attention.sliding_window_pattern"] = self.period
            keys["rope.freq_base_swa"] = self.local_theta
        return keys

    def layer_parts(self, layer: int) -> Iterator[Part]:
        width = (self.hidden_size,)
        for part in (
            *self.attention_parts(),
            *self.query_key_norms(),
            Part("post_attention_layernorm.weight", "post_attention_norm.weight", width),
            Part("pre_feedforward_layernorm.weight", "ffn_norm.weight", width),
            *self.feed_forward_parts(),
            Part("post_feedforward_layernorm.weight", "post_ffw_norm.weight", width),
        ):
            yield part.then(Raised(1)) if part.standard_name.endswith("norm.weight") else part

    def outer_parts(self) -> Iterator[Part]:
        return (part.then(Raised(1)) for part in super().outer_parts())

    def mlx_refusal(self) -> str | None:
        if cause := super().mlx_refusal():
            return cause
        if self.uneven:
            return "it needs layer_types to have full attention at even intervals"
        return None

    def mlx_layer_kinds(self) -> Config:
        return {"sliding_window_pattern": self.period, "rope_local_base_freq": self.local_theta}
