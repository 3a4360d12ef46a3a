"""The mixture of DeepSeek-V3 and GLM: dense layers first, a sigmoid router with a bias, and shared experts."""

from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ..parameters import Part
from .base import Settings, gated
from .mixtures import Mixture
from .mlx_traits import Config

_SIGMOID = 2


class SigmoidMixture(Mixture):
    mlx_ties: ClassVar[bool] = False

    moe_intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt
    routed_scaling_factor: PositiveFloat
    n_group: PositiveInt | None
    topk_group: PositiveInt | None
    num_experts_per_tok: PositiveInt = 8
    n_shared_experts: PositiveInt = 1
    norm_topk_prob: bool | None = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1
    mlp_bias: Literal[False] = False

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.experts % (self.n_group or 1):
            raise ValueError(f"n_group must divide the {self.experts} experts evenly")
        return self

    @property
    def dense_layers(self) -> int:
        return min(self.first_k_dense_replace, self.layers)

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size

    def settings(self) -> Settings:
        groups = self.n_group or 1
        used = self.topk_group or 1
        return super().settings() | {
            "leading_dense_block_count": self.dense_layers,
            "expert_feed_forward_length": self.expert_size,
            "expert_shared_count": self.n_shared_experts,
            # Choosing every group is no choice, and llama.cpp refuses it.
            "expert_group_count": groups if used < groups else 1,
            "expert_group_used_count": used if used < groups else 1,
            "expert_gating_func": _SIGMOID,
            "expert_weights_scale": self.routed_scaling_factor,
            "expert_weights_norm": bool(self.norm_topk_prob),
        }

    def layer_parts(self, layer: int) -> Iterator[Part]:
        yield from self.attention_parts()
        yield self.feed_forward_norm()
        if layer < self.dense_layers:
            yield from gated("mlp", "", self.hidden_size, self.intermediate_size)
            return
        yield from self.feed_forward_parts()
        yield Part("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", (self.experts,))
        yield from gated("mlp.shared_experts", "_shexp", self.hidden_size, self.n_shared_experts * self.expert_size)

    def mlx_refusal(self) -> str | None:
        if cause := super().mlx_refusal():
            return cause
        if self.norm_topk_prob and self.num_experts_per_tok == 1:
            return "it ignores norm_topk_prob where a token takes one expert"
        return None

    def mlx_layer_settings(self) -> Config:
        return super().mlx_layer_settings() | {"n_group": self.n_group or 1, "topk_group": self.topk_group or 1}
