"""Mixtral and Qwen3-MoE: a router, and experts whose matrices may be saved apart or stacked."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, Self

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...sources.tensor import Tensor
from ..parameters import DOWN, GATE, ROUTER, UP, Part, View
from .base import Settings, stacked
from .llama import Llama, Mistral
from .mlx_traits import Config
from .qwen import Qwen3
from .views import unstacked

EXPERT_COUNT = AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
_USUAL_MATRICES = ("gate_proj", "up_proj", "down_proj")
_EXPERT_MATRIX = re.compile(r"\.mlp\.experts\.\d+\.(?P<matrix>\w+)\.")


class Mixture(Llama):
    block: ClassVar[str] = "mlp"
    """What checkpoints on the Hub call torch's `mlp`."""
    matrices: ClassVar[tuple[str, ...]] = _USUAL_MATRICES
    """What the checkpoint calls an expert's gate, up and down."""
    stacks: ClassVar[re.Pattern[str]] = re.compile(r"(?P<layer>.*)\.mlp\.experts\.(gate_up_proj|(?P<down>down_proj))")
    loads_experts_apart: ClassVar[bool] = True
    """Whether transformers takes them so, and not only stacked."""
    router_source: ClassVar[str] = "mlp.gate"

    num_experts: NonNegativeInt
    num_experts_per_tok: NonNegativeInt

    @classmethod
    def bare_name(cls, name: str) -> str:
        return super().bare_name(name.replace(f".{cls.block}.", ".mlp."))

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, View]:
        """Experts that were saved stacked, as transformers holds them, under the names that they have on the Hub."""
        views = list[View]()
        for name, stack in tensors.items():
            match = self.stacks.fullmatch(name)
            if not match or len(stack.shape) != 3 or not stack.numeric:
                continue
            layer = match["layer"]
            matrices = self.matrices[-1:] if match["down"] else self.matrices[:-1]
            if self.bare_name(layer).startswith(self.layers_source):
                views += unstacked(stack, f"{layer}.{self.block}.experts", matrices, self.loads_experts_apart)
                router = tensors.get(f"{layer}.mlp.gate.weight")
                if router and self.block != "mlp":
                    views.append(View(replace(router, name=f"{layer}.{self.block}.gate.weight"), router.name, None))
        return {view.tensor.name: view for view in views if view.tensor.name not in tensors}

    @property
    def experts(self) -> int:
        return self.num_experts

    @property
    def expert_size(self) -> int:
        return self.intermediate_size

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.experts and not 0 < self.num_experts_per_tok <= self.experts:
            raise ValueError(
                f"num_experts_per_tok must be at least 1, and at most the {self.experts} experts that there are"
            )
        return self

    def settings(self) -> Settings:
        keys: Settings = {"expert_count": self.experts, "expert_used_count": self.num_experts_per_tok}
        return super().settings() | (keys if self.experts else {})

    def feed_forward_parts(self) -> Iterator[Part]:
        yield Part(f"{self.router_source}.weight", "ffn_gate_inp.weight", (self.experts, self.hidden_size), ROUTER)
        for matrix, role in zip(self.matrices, (GATE, UP, DOWN), strict=True):
            shape = (self.hidden_size, self.expert_size) if role == DOWN else (self.expert_size, self.hidden_size)
            yield from stacked(f"mlp.experts.#.{matrix}", f"ffn_{role.name}_exps", shape, role, self.experts)

    def mlx_layer_settings(self) -> Config:
        counts = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), self.experts)
        return super().mlx_layer_settings() | counts

    def mlx_name(self, name: str) -> str:
        if expert := _EXPERT_MATRIX.search(name):
            matrix = _USUAL_MATRICES[self.matrices.index(expert["matrix"])]
            name = name.replace(expert[0], f".mlp.switch_mlp.{matrix}.")
        return name.replace(".mlp.", f".{self.block}.")


class Mixtral(Mixture, Mistral):
    block: ClassVar[str] = "block_sparse_moe"
    matrices: ClassVar[tuple[str, ...]] = ("w1", "w3", "w2")
    usual_theta: ClassVar[float] = 1e6
    mlx_derives_head_size: ClassVar[bool] = True
    mlx_scales_rope: ClassVar[bool] = False

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_experts: PositiveInt = Field(8, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 2


class Qwen3Moe(Qwen3, Mixture):
    name: ClassVar[str] = "qwen3moe"
    llama_cpp_classifies: ClassVar[bool] = False
    mlx_scales_rope: ClassVar[bool] = False

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    moe_intermediate_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = Field(128, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @property
    def expert_size(self) -> int:
        return self.moe_intermediate_size

    @model_validator(mode="after")
    def _experts_in_every_layer(self) -> Self:
        if self.decoder_sparse_step != 1 or self.mlp_only_layers:
            raise ValueError("it needs experts in every layer: a decoder_sparse_step of 1, and no mlp_only_layers")
        return self

    def refusal(self) -> str | None:
        if not self.norm_topk_prob:
            return "llama.cpp's qwen3moe renormalises the experts' weights, so norm_topk_prob must be true"
        return super().refusal()

    def settings(self) -> Settings:
        return super().settings() | {"expert_feed_forward_length": self.expert_size}

    def mlx_layer_settings(self) -> Config:
        return super().mlx_layer_settings() | {"mlp_only_layers": []}
