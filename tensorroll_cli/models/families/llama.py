"""Llama and Mistral, and what their relatives share."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from ...runtime import limits
from ..parameters import ATTENTION_OUT, KEY, QUERY, VALUE, Part
from .base import Family, Settings, gated, linear
from .mlx_traits import Config
from .rope import RopeConfig


def paired(rows: range) -> tuple[int, ...]:
    """Each row of the first half, beside its like in the second."""
    half = len(rows) // 2
    return tuple(row for i in rows[:half] for row in (i, i + half))


class Llama(Family, RopeConfig):
    name: ClassVar[str] = "llama"
    embedding_source: ClassVar[str] = "embed_tokens.weight"
    layers_source: ClassVar[str] = "layers"
    ffn_norm: ClassVar[str] = "ffn_norm"
    """The standard name of the norm before the feed-forward block."""
    width_keys: ClassVar[tuple[str, ...]] = tuple(
        f"{kind}intermediate_size" for kind in ("", "moe_", "shared_", "shared_expert_")
    )
    mlx_derives_head_size: ClassVar[bool] = False
    """Whether mlx-lm's class ignores `head_dim`."""

    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False

    @model_validator(mode="after")
    def _a_possible_head(self) -> Self:
        """Tables of its length are made before any tensor's shape can contradict it."""
        limits.HEAD_SIZE.check("it", self.head_size)
        if self.rotates_part and (self.rotated % 2 or not self.rotated):
            raise ValueError(f"partial_rotary_factor must leave whole pairs of values to rotate, not {self.rotated}")
        return self

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotated(self) -> int:
        """Of a head's values."""
        return int(self.head_size * self.rotary_share)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def unwindowed_context(self) -> int:
        """The longest text in llama.cpp and mlx-lm, which ignore a window that all layers have."""
        return self.max_position_embeddings

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def output_bias(self) -> bool:
        return self.attention_bias

    def divides_among(self, devices: int) -> bool:
        """Where there are fewer heads with keys than devices, each is copied."""
        return (
            self.num_attention_heads % devices == 0 and max(self.kv_heads, devices) % min(self.kv_heads, devices) == 0
        )

    def rotary_order(self) -> tuple[int, ...]:
        """transformers rotates a head's row i with row i + half; llama.cpp's llama rotates neighbours."""
        return paired(range(self.head_size))

    def settings(self) -> Settings:
        return {
            "block_count": self.layers,
            "context_length": self.unwindowed_context,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.rotated,
            **self.rope_settings(self.max_position_embeddings),
        }

    def constants(self) -> dict[str, tuple[float, ...]]:
        return self.rope_constants(self.head_size)

    def layer_parts(self, layer: int) -> Iterator[Part]:
        yield from self.attention_parts()
        yield self.feed_forward_norm()
        yield from self.feed_forward_parts()

    def norm_before(self, part: Part) -> str | None:
        return self.ffn_norm if part.role.norm == "ffn_norm" else part.role.norm

    def feed_forward_norm(self) -> Part:
        return Part("post_attention_layernorm.weight", f"{self.ffn_norm}.weight", (self.hidden_size,))

    def attention_parts(self) -> Iterator[Part]:
        width = self.hidden_size
        order = self.rotary_order()
        queries = self.num_attention_heads * self.head_size
        keys = self.kv_heads * self.head_size
        yield Part("input_layernorm.weight", "attn_norm.weight", (width,))
        yield from linear("self_attn.q_proj", "attn_q", (queries, width), QUERY, self.qkv_bias, order)
        yield from linear("self_attn.k_proj", "attn_k", (keys, width), KEY, self.qkv_bias, order)
        yield from linear("self_attn.v_proj", "attn_v", (keys, width), VALUE, self.qkv_bias)
        yield from linear("self_attn.o_proj", "attn_output", (width, queries), ATTENTION_OUT, self.output_bias)

    def query_key_norms(self) -> Iterator[Part]:
        """For the relatives that have them."""
        yield Part("self_attn.q_norm.weight", "attn_q_norm.weight", (self.head_size,))
        yield Part("self_attn.k_norm.weight", "attn_k_norm.weight", (self.head_size,))

    def feed_forward_parts(self) -> Iterator[Part]:
        return gated("mlp", "", self.hidden_size, self.intermediate_size, self.mlp_bias)

    def outer_parts(self) -> Iterator[Part]:
        yield Part("norm.weight", "output_norm.weight", (self.hidden_size,))

    @property
    def mlx_context(self) -> int:
        """The longest text for which mlx-lm computes the source's model. The folder's config states no more."""
        return self.unwindowed_context

    def mlx_refusal(self) -> str | None:
        if self.mlx_derives_head_size and self.head_size * self.num_attention_heads != self.hidden_size:
            return "it needs head_dim to be hidden_size over num_attention_heads in this architecture"
        return self.mlx_rope_refusal()

    def mlx_warning(self) -> str | None:
        context = self.mlx_context
        if context == self.max_position_embeddings:
            return None
        lacking = "a sliding window" if context == self.unwindowed_context else "part of LongRoPE"
        return (
            f"config.json states a context of {context:,} tokens, not {self.max_position_embeddings:,}, "
            f"as mlx-lm lacks {lacking} in this architecture"
        )

    def mlx_config(self) -> Config:
        return {
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": self.mlx_context,
            **self.mlx_layer_kinds(),
            **self.mlx_layer_settings(),
            **self.mlx_rope(self.max_position_embeddings),
        }

    def mlx_layer_kinds(self) -> Config:
        """The keys that say which layers have full attention."""
        return {}

    def mlx_layer_settings(self) -> Config:
        return {"head_dim": self.head_size}


class Layered(Llama):
    """Its layers are of two kinds: with full attention, and with something cheaper."""

    layer_types: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _a_type_for_each_layer(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.layers:
            raise ValueError(f"layer_types must have an entry for each of the {self.layers} layers")
        return self

    @property
    @abstractmethod
    def usual_period(self) -> int:
        """Without `layer_types`, the last of every so many layers has full attention."""

    def is_full(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.usual_period == 0
        return self.layer_types[layer] in ("full_attention", "attention")

    @property
    def period(self) -> int | None:
        """None unless the full layers come at even intervals."""
        full = [layer + 1 for layer in range(self.layers) if self.is_full(layer)]
        period = full[0] if full else self.layers + 1
        return period if full == list(range(period, self.layers + 1, period)) else None

    def mlx_layer_kinds(self) -> Config:
        kinds = ["full_attention" if self.is_full(layer) else "sliding_attention" for layer in range(self.layers)]
        return {"layer_types": kinds}


class Windowed(Llama):
    sliding_window: PositiveInt | None = None

    @property
    def unwindowed_context(self) -> int:
        return min(self.max_position_embeddings, self.sliding_window or self.max_position_embeddings)


class Mistral(Windowed):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096
