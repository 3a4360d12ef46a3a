"""Granite: Llama with four multipliers; with experts; and with Mamba-2 in place of attention in some layers."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ...sources.tensor import Tensor
from ..parameters import STATE_IN, STATE_OUT, Part, View
from ..steps import NegativeExponential, Reshaped
from .base import Settings, gated
from .llama import Layered, Llama
from .mixtures import EXPERT_COUNT, Mixture
from .mlx_traits import Config
from .views import band

_NO_LIMIT = 1e30
"""Stands for infinity, which JSON lacks."""


class Granite(Llama):
    name: ClassVar[str] = "granite"
    mlx_derives_head_size: ClassVar[bool] = True

    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def settings(self) -> Settings:
        return super().settings() | {
            "attention.scale": self.attention_multiplier,
            "embedding_scale": self.embedding_multiplier,
            "residual_scale": self.residual_multiplier,
            "logit_scale": self.logits_scaling,
        }


class GraniteMoe(Granite, Mixture):
    name: ClassVar[str] = "granitemoe"
    block: ClassVar[str] = "block_sparse_moe"
    stacks: ClassVar[re.Pattern[str]] = re.compile(
        r"(?P<layer>.*)\.block_sparse_moe\."
        r"(input_linear\.weight|experts\.gate_up_proj|(?P<down>output_linear\.weight|experts\.down_proj))"
    )
    loads_experts_apart: ClassVar[bool] = False
    router_source: ClassVar[str] = "mlp.router"

    num_experts: PositiveInt = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: NonNegativeInt = 2
    mlp_bias: Literal[False] = False

    @classmethod
    def bare_name(cls, name: str) -> str:
        return super().bare_name(name.replace(".router.layer.", ".router."))

    def mlx_name(self, name: str) -> str:
        return super().mlx_name(name.replace(".mlp.router.", ".mlp.router.layer."))


class GraniteHybrid(GraniteMoe, Layered):
    name: ClassVar[str] = "granitehybrid"
    vllm_aliases: ClassVar[Mapping[str, str]] = {"mamba": "mixer"}
    mlx_scales_rope: ClassVar[bool] = False

    num_experts: NonNegativeInt = Field(8, validation_alias=EXPERT_COUNT)
    shared_intermediate_size: PositiveInt = 1024
    position_embedding_type: str | None = None
    layer_types: tuple[Literal["attention", "full_attention", "mamba", "linear_attention"], ...] | None = None
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: PositiveInt = 4
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: Literal[True] = True
    mamba_proj_bias: Literal[False] = False
    time_step_limit: tuple[float, object] | None = None

    @classmethod
    def bare_name(cls, name: str) -> str:
        return super().bare_name(name.replace(".shared_mlp.output_linear.", ".shared_mlp.down_proj."))

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, View]:
        views = super().views(tensors)
        for name, whole in tensors.items():
            if name.endswith(".shared_mlp.input_linear.weight") and len(whole.shape) == 2 and whole.numeric:
                half = whole.shape[0] // 2
                for matrix, rows in ("gate_proj", range(half)), ("up_proj", range(half, whole.shape[0])):
                    view_name = name.replace("input_linear", matrix)
                    views[view_name] = band(whole, view_name, rows)
        return views

    @property
    def usual_period(self) -> int:
        return self.layers + 1

    @property
    def architecture(self) -> str:
        if self.period != 1:
            return self.name
        return GraniteMoe.name if self.experts else Granite.name

    @property
    def state_width(self) -> int:
        return self.mamba_expand * self.hidden_size

    def refusal(self) -> str | None:
        if self.architecture == GraniteMoe.name and self.position_embedding_type != "rope":
            return 'llama.cpp\'s granitemoe always rotates, so position_embedding_type must be "rope"'
        if self.architecture != self.name:
            return None
        if self.mamba_expand != 2:
            return "llama.cpp's granitehybrid needs mamba_expand to be 2"
        least, most = self.time_step_limit or (0, None)
        if least > 0 or (isinstance(most, int | float) and math.isfinite(most)):
            return "llama.cpp's granitehybrid does not clamp time steps, so time_step_limit must be 0 to infinity"
        return None

    def settings(self) -> Settings:
        keys = super().settings() | {"rope.scaling.finetuned": self.position_embedding_type == "rope"}
        keys["expert_shared_feed_forward_length" if self.experts else "feed_forward_length"] = (
            self.shared_intermediate_size
        )
        if self.architecture != self.name:
            return keys
        return keys | {
            "attention.head_count_kv": [self.kv_heads if self.is_full(layer) else 0 for layer in range(self.layers)],
            "ssm.conv_kernel": self.mamba_d_conv,
            "ssm.state_size": self.mamba_d_state,
            "ssm.group_count": self.mamba_n_groups,
            "ssm.inner_size": self.state_width,
            "ssm.time_step_rank": self.mamba_n_heads,
        }

    def layer_parts(self, layer: int) -> Iterator[Part]:
        yield from self.attention_parts() if self.is_full(layer) else self._mamba_parts()
        yield self.feed_forward_norm()
        if self.experts:
            yield from self.feed_forward_parts()
        suffix = "_shexp" if self.experts else ""
        yield from gated("shared_mlp", suffix, self.hidden_size, self.shared_intermediate_size)

    def _mamba_parts(self) -> Iterator[Part]:
        width, inner, heads, groups = self.hidden_size, self.state_width, self.mamba_n_heads, self.mamba_n_groups
        channels = inner + 2 * groups * self.mamba_d_state
        taps = self.mamba_d_conv
        yield Part("input_layernorm.weight", "attn_norm.weight", (width,))
        yield Part("mamba.in_proj.weight", "ssm_in.weight", (inner + channels + heads, width), STATE_IN)
        yield _reshaped("mamba.conv1d.weight", "ssm_conv1d.weight", (channels, 1, taps), (channels, taps))
        yield Part("mamba.conv1d.bias", "ssm_conv1d.bias", (channels,))
        yield Part("mamba.dt_bias", "ssm_dt.bias", (heads,))
        yield _reshaped("mamba.A_log", "ssm_a", (heads,), (heads, 1)).then(NegativeExponential())
        yield _reshaped("mamba.D", "ssm_d", (heads,), (heads, 1))
        yield _reshaped("mamba.norm.weight", "ssm_norm.weight", (inner,), (groups, inner // groups))
        yield Part("mamba.out_proj.weight", "ssm_out.weight", (width, inner), STATE_OUT)

    def mlx_refusal(self) -> str | None:
        if cause := super().mlx_refusal():
            return cause
        if self.period != 1 and self.mamba_n_groups > 1:
            return "it needs mamba_n_groups to be 1"
        return None

    def mlx_layer_kinds(self) -> Config:
        return {"layer_types": ["attention" if self.is_full(layer) else "mamba" for layer in range(self.layers)]}

    def mlx_layer_settings(self) -> Config:
        least, most = self.time_step_limit or (0.0, None)
        keys = super().mlx_layer_settings() | {
            "time_step_limit": (least, min(most, _NO_LIMIT) if isinstance(most, int | float) else _NO_LIMIT),
            "position_embedding_type": "rope" if self.position_embedding_type == "rope" else "nope",
            "mamba_d_head": self.state_width // self.mamba_n_heads,
        }
        if not self.experts:
            keys["intermediate_size"] = self.shared_intermediate_size
        return keys

    def mlx_name(self, name: str) -> str:
        if not self.experts:
            return name.replace(".shared_mlp.", ".mlp.")
        return super().mlx_name(name.replace(".shared_mlp.down_proj.", ".shared_mlp.output_linear."))

    def mlx_keeps_whole(self, part: Part) -> bool:
        return bool(self.experts) and ".shared_mlp." in part.name

    @classmethod
    def is_in_mlx_layout(cls, tensor: Tensor) -> bool:
        return ".mlp.gate_proj." in tensor.name


def _reshaped(name: str, standard_name: str, saved_shape: tuple[int, ...], shape: tuple[int, ...]) -> Part:
    return Part(name, standard_name, shape, steps=(Reshaped(saved_shape, shape),))
