"""Ministral 3 and Devstral 2: Mistral with all of YaRN's settings, and queries that grow with their position."""

import math
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from .base import Settings
from .llama import Mistral
from .rope import Rope


class Ministral3(Mistral):
    name: ClassVar[str] = "mistral3"
    mlx_reads_rope_parameters: ClassVar[bool] = True
    yarn_settings: ClassVar[tuple[str, ...]] = ("beta_fast", "beta_slow", "mscale_all_dim")
    usual_rope: ClassVar[Rope] = Rope(
        rope_type="yarn",
        rope_theta=1e6,
        factor=16,
        original_max_position_embeddings=16384,
        mscale=1,
        mscale_all_dim=1,
        llama_4_scaling_beta=0.1,
    )

    num_hidden_layers: PositiveInt = 34
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262144
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None

    def rope_settings(self, context: int) -> Settings:
        keys = super().rope_settings(context)
        rope = self.rope
        if beta := rope.llama_4_scaling_beta:
            keys["attention.temperature_scale"] = beta
            keys["rope.scaling.original_context_length"] = rope.original_max_position_embeddings or context
        if rope.rope_type != "yarn":
            return keys
        keys |= {
            "rope.scaling.yarn_beta_fast": rope.beta_fast or 32.0,
            "rope.scaling.yarn_beta_slow": rope.beta_slow or 1.0,
        }
        if divisor := rope.mscale_all_dim:
            # llama.cpp takes mscale to be 1, so its factor is corrected to transformers'.
            usual = rope.growth(rope.mscale) / rope.growth(divisor) if rope.mscale else rope.growth()
            correction = (rope.attention_factor or usual) * rope.growth(divisor) / rope.growth()
            keys |= {"rope.scaling.yarn_log_multiplier": divisor, "rope.scaling.attn_factor": correction}
            if math.isclose(correction, 1):
                del keys["rope.scaling.attn_factor"]
        return keys
