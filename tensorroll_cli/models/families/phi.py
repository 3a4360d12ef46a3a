"""Phi-3 and Phi-4: fused matrices, which llama.cpp takes as they are, and LongRoPE on part of each head."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ..parameters import ATTENTION_OUT, DOWN, QKV, UP, Part
from .base import Settings, linear
from .llama import Windowed
from .mlx_traits import Config

_GAIN_TOLERANCE = 2.5e-4
"""Of attention's scores. It is half of what F16 rounds them by."""
_MOST_STEPS = 1024


class _MlxLongRope(NamedTuple):
    """mlx-lm has one set of factors, and takes the square of their gain to be log(context) / log(original)."""

    context: int
    original: int


class Phi3(Windowed):
    name: ClassVar[str] = "phi3"
    # transformers reads the last two as older names of longrope.
    rope_types: ClassVar[tuple[str, ...]] = ("default", "longrope", "su", "yarn")
    rotates_part: ClassVar[bool] = True

    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 8192
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: Annotated[int, Field(gt=1)] = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @model_validator(mode="after")
    def _as_llama_cpp_rotates(self) -> Self:
        if self.head_size * self.num_attention_heads != self.hidden_size:
            raise ValueError("llama.cpp's phi3 needs head_dim to be hidden_size over num_attention_heads")
        if any(len(factors) != self.rotated // 2 for factors in self.constants().values()):
            raise ValueError(f"longrope needs a long_factor and a short_factor of {self.rotated // 2} numbers each")
        return self

    def rope_settings(self, context: int) -> Settings:
        rope, original = self.rope, self.original_max_position_embeddings
        keys: Settings = {
            "rope.freq_base": self.theta,
            "rope.scaling.original_context_length": original,
        }
        if rope.rope_type != "default":
            keys["rope.scaling.attn_factor"] = rope.attention_factor or float(f"{self.rope_gain:.9g}")
        return keys

    @property
    def rope_gain(self) -> float:
        """What LongRoPE scales the rotated values of queries and keys by, at every length."""
        original = self.original_max_position_embeddings
        stretch = max(self.rope.factor or self.max_position_embeddings / original, 1)
        return self.rope.attention_factor or math.sqrt(1 + math.log(stretch, original))

    def settings(self) -> Settings:
        return super().settings() | {"attention.sliding_window": self.sliding_window or 0}

    def constants(self) -> dict[str, tuple[float, ...]]:
        rope = self.rope
        if rope.rope_type == "default":
            return {}
        return {"rope_factors_long.weight": rope.long_factor, "rope_factors_short.weight": rope.short_factor}

    def attention_parts(self) -> Iterator[Part]:
        width = self.hidden_size
        keys = self.kv_heads * self.head_size
        yield Part("input_layernorm.weight", "attn_norm.weight", (width,))
        yield from linear("self_attn.qkv_proj", "attn_qkv", (width + 2 * keys, width), QKV, bias=False)
        yield from linear("self_attn.o_proj", "attn_output", (width, width), ATTENTION_OUT, bias=False)

    def feed_forward_parts(self) -> Iterator[Part]:
        width, inner = self.hidden_size, self.intermediate_size
        yield Part("mlp.gate_up_proj.weight", "ffn_up.weight", (2 * inner, width), UP, runs=2)
        yield from linear("mlp.down_proj", "ffn_down", (width, inner), DOWN, bias=False)

    def _mlx_long_rope(self) -> _MlxLongRope | None:
        """The longest context at which two whole numbers give the source's gain, if it has LongRoPE."""
        if self.rope.rope_type == "default":
            return None
        longest, original = self.unwindowed_context, self.original_max_position_embeddings
        if self.rope.short_factor != self.rope.long_factor:
            longest = min(longest, original)
        wanted = self.rope_gain**2
        for context in range(longest, max(longest // 4 - 1, 1), -1)[:_MOST_STEPS]:
            for base in original, max(round(context ** (1 / max(wanted, 1))), 2):
                if math.isclose(max(math.log(context, base), 1), wanted, rel_tol=_GAIN_TOLERANCE):
                    return _MlxLongRope(context, base)
        return None

    @property
    def mlx_context(self) -> int:
        long_rope = self._mlx_long_rope()
        return long_rope.context if long_rope else super().mlx_context

    def mlx_misread_key(self) -> str | None:
        return None if self.rope.rope_type == "default" or self._mlx_long_rope() else "attention_factor"

    def mlx_rope(self, context: int) -> Config:
        keys = super().mlx_rope(context)
        if long_rope := self._mlx_long_rope():
            factors = self.rope.short_factor  # mlx-lm reads only `long_factor`.
            scaling = {"rope_type": "longrope", "type": "longrope", "short_factor": factors, "long_factor": factors}
            keys |= {"rope_scaling": scaling, "original_max_position_embeddings": long_rope.original}
        return keys
