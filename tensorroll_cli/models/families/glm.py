"""GLM-4.5 to 4.7: DeepSeek-V3's mixture, with plain attention that rotates part of each head."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..parameters import Part
from .mixtures import EXPERT_COUNT
from .rope import Share
from .routed import SigmoidMixture


class Glm4Moe(SigmoidMixture):
    name: ClassVar[str] = "glm4moe"
    ffn_norm: ClassVar[str] = "post_attention_norm"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")
    rotates_part: ClassVar[bool] = True
    mlx_scales_rope: ClassVar[bool] = False

    intermediate_size: PositiveInt = 10944
    num_hidden_layers: PositiveInt = 46
    num_attention_heads: PositiveInt = 96
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: Share | None = 0.5
    use_qk_norm: bool = False
    num_experts: PositiveInt = Field(128, validation_alias=EXPERT_COUNT)
    moe_intermediate_size: PositiveInt = 1408
    first_k_dense_replace: NonNegativeInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: PositiveInt | None = 1
    topk_group: PositiveInt | None = 1

    @property
    def output_bias(self) -> bool:
        return False

    def rotary_order(self) -> tuple[int, ...]:
        return ()

    def attention_parts(self) -> Iterator[Part]:
        yield from super().attention_parts()
        if self.use_qk_norm:
            yield from self.query_key_norms()
