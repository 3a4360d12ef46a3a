"""DeepSeek-V3 and R1: attention through a narrow latent, which llama.cpp widens head by head."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...runtime import limits
from ...runtime.errors import InputError
from ...sources.tensor import Tensor
from ..parameters import ATTENTION_OUT, QUERY, Part, Role, View
from ..steps import Transposed
from .base import Settings, linear, stacked
from .llama import paired
from .mixtures import EXPERT_COUNT
from .mlx_traits import Config
from .routed import SigmoidMixture
from .views import band

_TO_LATENT = Role("to_latent", "attn_norm", "to_latent")
_LATENT_QUERY, _LATENT_KEY = Role("latent_query", "attn_q_a_norm"), Role("latent_key")
_LATENT_VALUE = Role("latent_value", "attn_kv_a_norm")
_LAYERS_OF_LITE = 26, 27


class DeepseekV3(SigmoidMixture):
    name: ClassVar[str] = "deepseek2"
    implied: ClassVar[Mapping[str, str]] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    rope_types: ClassVar[tuple[str, ...]] = ("default", "yarn")
    yarn_settings: ClassVar[tuple[str, ...]] = ("beta_fast", "beta_slow", "mscale_all_dim")
    mlx_nulls: ClassVar[tuple[str, ...]] = ("q_lora_rank",)

    hidden_size: PositiveInt = 7168
    intermediate_size: PositiveInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    max_position_embeddings: PositiveInt = 4096
    attention_bias: Literal[False] = False
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    num_experts: PositiveInt = Field(256, validation_alias=EXPERT_COUNT)
    moe_intermediate_size: PositiveInt = 2048
    first_k_dense_replace: NonNegativeInt = 3
    routed_scaling_factor: PositiveFloat = 2.5
    n_group: PositiveInt | None = 8
    topk_group: PositiveInt | None = 4

    @model_validator(mode="after")
    def _a_possible_latent(self) -> Self:
        limits.HEAD_SIZE.check("its latent", self.kv_lora_rank)
        limits.HEAD_SIZE.check("the values of all heads together", self.num_attention_heads * self.v_head_dim)
        return self

    @property
    def head_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def rotated(self) -> int:
        return self.qk_rope_head_dim

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, View]:
        """`kv_b_proj` has each head's keys, and then its values."""
        views = super().views(tensors)
        keys = self.qk_nope_head_dim
        step = self.qk_nope_head_dim + self.v_head_dim
        for name, whole in tensors.items():
            if not (name.endswith(".self_attn.kv_b_proj.weight") and whole.numeric):
                continue
            shape = (self.num_attention_heads * step, self.kv_lora_rank)
            if whole.shape != shape:
                raise InputError(
                    f"{name}: its shape is {list(whole.shape)}, but config.json implies {list(shape)}; "
                    "use the config that belongs to these weights"
                )
            for head, first in enumerate(range(0, shape[0], step)):
                for kind, rows in ("k", range(first, first + keys)), ("v", range(first + keys, first + step)):
                    view_name = name.replace("kv_b_proj", f"kv_b_proj.{head}.{kind}")
                    views[view_name] = band(whole, view_name, rows)
        return views

    def refusal(self) -> str | None:
        if self.q_lora_rank and self.layers in _LAYERS_OF_LITE:
            return f"llama.cpp's deepseek2 ignores q_lora_rank in a model of {self.layers} layers"
        rope = self.rope
        if rope.rope_type != "yarn":
            return None
        if (rope.beta_fast or 32, rope.beta_slow or 1) != (32, 1):
            return "llama.cpp's deepseek2 needs YaRN's beta_fast to be 32 and its beta_slow 1"
        if not rope.mscale or rope.mscale != rope.mscale_all_dim or rope.attention_factor not in (None, 1):
            return "llama.cpp's deepseek2 needs YaRN's mscale and mscale_all_dim, equal, and no attention_factor"
        return None

    def settings(self) -> Settings:
        keys = super().settings() | {
            "attention.head_count_kv": 1,
            "attention.key_length": self.kv_lora_rank + self.rotated,
            "attention.value_length": self.kv_lora_rank,
            "attention.key_length_mla": self.head_size,
            "attention.value_length_mla": self.v_head_dim,
            "attention.q_lora_rank": self.q_lora_rank or 0,
            "attention.kv_lora_rank": self.kv_lora_rank,
        }
        if self.rope.rope_type == "yarn" and self.rope.mscale_all_dim:
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * self.rope.mscale_all_dim  # llama.cpp divides it again.
            keys.pop("rope.scaling.attn_factor", None)
        return keys

    def _order(self, before: int) -> tuple[int, ...]:
        """Of the rotated rows, which follow others."""
        return () if self.rope_interleave else (*range(before), *paired(range(before, before + self.rotated)))

    def attention_parts(self) -> Iterator[Part]:
        width, heads, latent = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        queries = heads * self.head_size
        order = self._order(self.qk_nope_head_dim)
        yield Part("input_layernorm.weight", "attn_norm.weight", (width,))
        if rank := self.q_lora_rank:
            yield from linear("self_attn.q_a_proj", "attn_q_a", (rank, width), _TO_LATENT, False)
            yield Part("self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight", (rank,))
            yield from linear("self_attn.q_b_proj", "attn_q_b", (queries, rank), _LATENT_QUERY, False, order)
        else:
            yield from linear("self_attn.q_proj", "attn_q", (queries, width), QUERY, False, order)
        shape = latent + self.rotated, width
        yield from linear(
            "self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", shape, _TO_LATENT, False, self._order(latent)
        )
        yield Part("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight", (latent,))
        for part in stacked("self_attn.kv_b_proj.#.k", "attn_k_b", (latent, self.qk_nope_head_dim), _LATENT_KEY, heads):
            yield part.then(Transposed())
        yield from stacked("self_attn.kv_b_proj.#.v", "attn_v_b", (self.v_head_dim, latent), _LATENT_VALUE, heads)
        yield from linear("self_attn.o_proj", "attn_output", (width, heads * self.v_head_dim), ATTENTION_OUT, False)

    def mlx_refusal(self) -> str | None:
        if cause := super().mlx_refusal():
            return cause
        if not self.rope_interleave:
            return "it needs rope_interleave to be true"
        return None

    def mlx_layer_settings(self) -> Config:
        return {key: value for key, value in super().mlx_layer_settings().items() if key != "head_dim"}

    def mlx_name(self, name: str) -> str:
        name = re.sub(r"kv_b_proj\.\d+\.k\.", "embed_q.", name)
        name = re.sub(r"kv_b_proj\.\d+\.v\.", "unembed_out.", name)
        return super().mlx_name(name)
