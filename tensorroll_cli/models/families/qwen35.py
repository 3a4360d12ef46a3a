"""Qwen3.5 and 3.6: gated delta networks between the layers of attention, and norms that store their gain less 1."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ...runtime import limits
from ..parameters import QUERY, ROUTER, STATE_IN, STATE_OUT, Part, Role
from ..steps import NegativeExponential, Raised, Reshaped, reordering_columns, reordering_rows
from .base import Settings, gated, linear
from .llama import Layered
from .mixtures import EXPERT_COUNT, Mixture
from .mlx_traits import Config
from .qwen import MultiAxis
from .rope import Share

_RATE = Role("state_rate", "attn_norm", packs=False)
"""It has one row a head, which is fewer than vLLM's quantized kernels take."""


class Qwen35(MultiAxis, Layered):
    name: ClassVar[str] = "qwen35"
    ffn_norm: ClassVar[str] = "post_attention_norm"
    rotates_part: ClassVar[bool] = True
    usual_sections: ClassVar[tuple[int, int, int]] = (11, 11, 10)
    llama_cpp_classifies: ClassVar[bool] = False
    mlx_model_type: ClassVar[str | None] = "qwen3_5"
    mlx_wraps: ClassVar[bool] = True
    mlx_reads_rope_parameters: ClassVar[bool] = True

    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    partial_rotary_factor: Share | None = 0.25
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        """The orders of rows are made before any tensor's shape can contradict them."""
        limits.HEAD_SIZE.check("the heads of linear attention together", max(self._keys, self._values))
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    @property
    def usual_period(self) -> int:
        return self.full_attention_interval

    @property
    def _keys(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def _values(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    def refusal(self) -> str | None:
        if self.period is None:
            return f"llama.cpp's {self.name} needs layer_types to have full attention at even intervals"
        if self.linear_key_head_dim != self.linear_value_head_dim:
            return f"llama.cpp's {self.name} needs linear_key_head_dim and linear_value_head_dim to be equal"
        return None

    def settings(self) -> Settings:
        return super().settings() | {
            "full_attention_interval": self.period or 0,
            "ssm.conv_kernel": self.linear_conv_kernel_dim,
            "ssm.state_size": self.linear_key_head_dim,
            "ssm.group_count": self.linear_num_key_heads,
            "ssm.time_step_rank": self.linear_num_value_heads,
            "ssm.inner_size": self._values,
        }

    def layer_parts(self, layer: int) -> Iterator[Part]:
        mixer = self._gated_attention_parts() if self.is_full(layer) else self._delta_parts()
        for part in (*mixer, self.feed_forward_norm(), *self.feed_forward_parts()):
            raised = part.standard_name.endswith("_norm.weight") and part.standard_name != "ssm_norm.weight"
            yield part.then(Raised(1)) if raised else part

    def outer_parts(self) -> Iterator[Part]:
        return (part.then(Raised(1)) for part in super().outer_parts())

    def _gated_attention_parts(self) -> Iterator[Part]:
        """Each head's queries are followed by its gates."""
        for part in (*self.attention_parts(), *self.query_key_norms()):
            yield replace(part, shape=(2 * part.shape[0], part.shape[1])) if part.role == QUERY else part

    def _value_order(self, size: int, before: int = 0) -> tuple[int, ...]:
        """For heads of `size` rows, after other rows. The value heads that share a key head are neighbours in
        transformers, and llama.cpp has the first of every group, then the second, and so on."""
        heads = self.linear_num_value_heads
        group = heads // self.linear_num_key_heads
        if group == 1:
            return ()
        tiled = (head for first in range(group) for head in range(first, heads, group))
        return *range(before), *(before + head * size + row for head in tiled for row in range(size))

    def _delta_parts(self) -> Iterator[Part]:
        width, heads, size = self.hidden_size, self.linear_num_value_heads, self.linear_value_head_dim
        channels = 2 * self._keys + self._values
        taps = self.linear_conv_kernel_dim
        by_head = self._value_order(1)
        by_value = self._value_order(size)
        by_channel = self._value_order(size, before=2 * self._keys)
        yield Part("input_layernorm.weight", "attn_norm.weight", (width,))
        for part in (
            *linear("in_proj_qkv", "attn_qkv", (channels, width), STATE_IN, False, by_channel),
            *linear("in_proj_z", "attn_gate", (self._values, width), STATE_IN, False, by_value),
            *linear("in_proj_b", "ssm_beta", (heads, width), _RATE, False, by_head),
            *linear("in_proj_a", "ssm_alpha", (heads, width), _RATE, False, by_head),
            Part(
                "conv1d.weight",
                "ssm_conv1d.weight",
                (channels, taps),
                steps=(Reshaped((channels, 1, taps), (channels, taps)), *reordering_rows(by_channel)),
            ),
            Part("dt_bias", "ssm_dt.bias", (heads,), steps=reordering_rows(by_head)),
            Part("A_log", "ssm_a", (heads,), steps=(*reordering_rows(by_head), NegativeExponential())),
            Part("norm.weight", "ssm_norm.weight", (size,)),
            Part("out_proj.weight", "ssm_out.weight", (width, self._values), STATE_OUT, reordering_columns(by_value)),
        ):
            yield replace(part, name=f"linear_attn.{part.name}")

    def mlx_refusal(self) -> str | None:
        if cause := super().mlx_refusal():
            return cause
        if self.period in (None, 1):
            return "it needs layers of linear attention, and full attention at even intervals"
        return None

    def mlx_layer_kinds(self) -> Config:
        return {"full_attention_interval": self.period}


class Qwen35Moe(Qwen35, Mixture):
    name: ClassVar[str] = "qwen35moe"
    mlx_model_type: ClassVar[str | None] = "qwen3_5_moe"

    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: PositiveInt = Field(256, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 8

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size

    def settings(self) -> Settings:
        return {key: value for key, value in super().settings().items() if key != "feed_forward_length"} | {
            "expert_feed_forward_length": self.expert_size,
            "expert_shared_feed_forward_length": self.shared_expert_intermediate_size,
        }

    def feed_forward_parts(self) -> Iterator[Part]:
        width = self.hidden_size
        yield from super().feed_forward_parts()
        yield from gated("mlp.shared_expert", "_shexp", width, self.shared_expert_intermediate_size)
        yield Part("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", (1, width), ROUTER)
