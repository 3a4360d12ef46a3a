"""Mixtral and Qwen3-MoE: a router, and experts whose matrices GGUF stacks along a new first axis."""

from collections.abc import Iterator
from typing import ClassVar, Self

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from ...sources.gguf.header import Value
from ...targets.model import Expert, Role
from .base import Part
from .llama import Llama, Mistral
from .qwen import Qwen3

_COUNT = AliasChoices("num_local_experts", "num_experts")


class _Mixture(Llama):
    matrices: ClassVar[tuple[str, str, str]]
    """What the checkpoint calls an expert's gate, up and down."""

    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt

    @property
    def experts(self) -> int:
        return self.num_experts

    @property
    def expert_size(self) -> int:
        return self.intermediate_size

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.num_experts_per_tok > self.experts:
            raise ValueError(f"num_experts_per_tok must be at most the {self.experts} experts that there are")
        return self

    def metadata(self) -> dict[str, Value]:
        return super().metadata() | {"expert_count": self.experts, "expert_used_count": self.num_experts_per_tok}

    def feed_forward_parts(self) -> Iterator[Part]:
        yield Part("mlp.gate.weight", "ffn_gate_inp.weight", (self.experts, self.width))
        for matrix, role in zip(self.matrices, (Role.GATE, Role.UP, Role.DOWN), strict=True):
            shape = (self.width, self.expert_size) if role == Role.DOWN else (self.expert_size, self.width)
            for number in range(self.experts):
                source, name = f"mlp.experts.{number}.{matrix}.weight", f"ffn_{role}_exps.weight"
                yield Part(source, name, shape, role, expert=Expert(number, self.experts))


class Mixtral(_Mixture, Mistral):
    matrices: ClassVar[tuple[str, str, str]] = ("w1", "w3", "w2")
    usual_theta: ClassVar[float] = 1e6

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None
    num_experts: PositiveInt = Field(8, validation_alias=_COUNT)
    num_experts_per_tok: PositiveInt = 2


class Qwen3Moe(Qwen3, _Mixture):
    name: ClassVar[str] = "qwen3moe"
    matrices: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    moe_intermediate_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = Field(128, validation_alias=_COUNT)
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
        return None

    def metadata(self) -> dict[str, Value]:
        return super().metadata() | {"expert_feed_forward_length": self.expert_size}
