"""Rotary position settings, in each spelling that transformers has used."""

import math
from typing import Annotated, ClassVar, Self

from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...runtime.documents import ExternalDocument
from .base import Settings
from .mlx_traits import Config

Share = Annotated[float, Field(gt=0, le=1)]

_LLAMA3_CONTEXT = 8192
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "mscale_all_dim": 0, "truncate": True}


class Rope(ExternalDocument):
    rope_type: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    attention_factor: PositiveFloat | None = None
    long_factor: tuple[PositiveFloat, ...] = ()
    short_factor: tuple[PositiveFloat, ...] = ()
    partial_rotary_factor: Share | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True
    llama_4_scaling_beta: NonNegativeFloat | None = None
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None

    def growth(self, multiplier: float = 1) -> float:
        """What YaRN scales queries and keys by."""
        return 1 + 0.1 * multiplier * math.log(self.factor or 1)


class RopeConfig(ExternalDocument):
    # Dynamic scaling changes nothing within the trained context.
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn", "llama3")
    usual_theta: ClassVar[float] = 1e4
    rotates_part: ClassVar[bool] = False
    yarn_settings: ClassVar[tuple[str, ...]] = ()
    """Those that may have other values than the usual ones."""
    usual_rope: ClassVar[Rope] = Rope()
    mlx_scales_rope: ClassVar[bool] = True
    """Whether mlx-lm's class has the types of RoPE that change the frequencies."""
    mlx_reads_rope_parameters: ClassVar[bool] = False
    """Whether mlx-lm's class reads that key, and not the older `rope_theta` and `rope_scaling`."""

    rope_theta: PositiveFloat | None = None
    rope_parameters: Rope | None = None
    rope_scaling: Rope | None = None
    partial_rotary_factor: Share | None = None

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or self.usual_rope

    @property
    def theta(self) -> float:
        older = self.rope_theta or (self.rope_parameters or self.rope).rope_theta
        return self.rope.rope_theta or older or self.usual_theta

    @property
    def rotary_share(self) -> float:
        return self.rope.partial_rotary_factor or self.partial_rotary_factor or 1

    @model_validator(mode="after")
    def _known_rope(self) -> Self:
        if self.rope.rope_type not in self.rope_types:
            raise ValueError(f"the RoPE type {self.rope.rope_type!r} is not one of {', '.join(self.rope_types)}")
        if self.rotary_share != 1 and not self.rotates_part:
            raise ValueError("partial_rotary_factor must be 1, as llama.cpp rotates whole heads in this architecture")
        if self.rope.rope_type in ("linear", "yarn") and "longrope" not in self.rope_types and not self.rope.factor:
            raise ValueError(f"{self.rope.rope_type} RoPE needs a factor")
        for key, usual in _USUAL_YARN.items():
            read = self.rope.rope_type == "yarn" and key not in self.yarn_settings
            if read and getattr(self.rope, key) not in (None, usual):
                raise ValueError(
                    f"{key} must be {str(usual).lower()}, as llama.cpp reads no other in this architecture"
                )
        return self

    def rope_settings(self, context: int) -> Settings:
        rope = self.rope
        keys: Settings = {"rope.freq_base": self.theta}
        if rope.factor and rope.rope_type in ("linear", "yarn"):
            keys |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
        if rope.factor and rope.rope_type == "yarn":
            keys["rope.scaling.original_context_length"] = rope.original_max_position_embeddings or context
            if rope.attention_factor:
                # llama.cpp multiplies by YaRN's usual factor itself.
                keys["rope.scaling.attn_factor"] = rope.attention_factor / rope.growth()
        return keys

    def rope_constants(self, head_size: int) -> dict[str, tuple[float, ...]]:
        """llama3 scaling is a tensor of divisors: 1 for short wavelengths, the factor for long ones."""
        rope = self.rope
        if rope.rope_type != "llama3":
            return {}
        factor = rope.factor or 8.0
        context = rope.original_max_position_embeddings or _LLAMA3_CONTEXT

        def divisor(pair: int) -> float:
            turns = context / (2 * math.pi * self.theta ** (2 * pair / head_size))
            if not rope.low_freq_factor < turns < rope.high_freq_factor:
                return factor if turns <= rope.low_freq_factor else 1.0
            share = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
            return float(f"{1 / ((1 - share) / factor + share):.9g}")

        return {"rope_freqs.weight": tuple(divisor(pair) for pair in range(head_size // 2))}

    def mlx_rope_refusal(self) -> str | None:
        rope = self.rope
        if not self.mlx_scales_rope and rope.rope_type not in ("default", "dynamic"):
            return f"it has no {rope.rope_type} RoPE in this architecture"
        if key := self.mlx_misread_key():
            return f"it does not scale RoPE by this {key}"
        if rope.rope_type == "yarn" and not rope.truncate:
            return (
                "it ignores YaRN's `truncate: false`, and so rotates at other frequencies "
                "(to accept those, set it to true)"
            )
        return None

    def mlx_misread_key(self) -> str | None:
        """The key by which transformers would scale queries and keys otherwise than mlx-lm."""
        rope = self.rope
        if rope.rope_type != "yarn":
            return None
        in_mlx = rope.growth(1 if rope.mscale is None else rope.mscale) / rope.growth(rope.mscale_all_dim or 0)
        wanted = rope.attention_factor or (in_mlx if rope.mscale and rope.mscale_all_dim else rope.growth())
        if math.isclose(in_mlx, wanted, rel_tol=1e-4):
            return None
        return "attention_factor" if rope.attention_factor else "mscale"

    def mlx_rope(self, context: int) -> Config:
        kind = self.rope.rope_type
        stated = self.rope.model_dump(exclude_unset=True, exclude_none=True) | {"rope_type": kind, "type": kind}
        if kind in ("yarn", "llama3"):
            stated.setdefault("original_max_position_embeddings", context if kind == "yarn" else _LLAMA3_CONTEXT)
        share = {"partial_rotary_factor": self.rotary_share}
        if self.mlx_reads_rope_parameters:
            return {"rope_parameters": stated | {"rope_theta": self.theta} | share}
        stated.pop("rope_theta", None)
        keys: Config = {"rope_theta": self.theta, "rope_scaling": None if kind == "default" else stated}
        return keys | share if self.rotates_part else keys
