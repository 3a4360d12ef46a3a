"""gpt-oss: attention with sinks, and experts with biases, saved as [inputs, outputs] with gate and up in turn."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from ...sources.safetensors.mxfp4 import Mxfp4Stack
from ...sources.tensor import Tensor
from ..parameters import DOWN, GATE, UP, Part, View
from ..steps import Transposed
from .base import Settings
from .llama import Layered
from .mixtures import EXPERT_COUNT, Mixture
from .rope import Rope
from .views import every_other_column

_PERIOD = 2
_USUAL_SWIGLU = 1.702, 7
_STACK = re.compile(r"(?P<experts>.*\.mlp\.experts)\.(?P<kind>gate_up|down)_proj(?P<bias>_bias)?")
_HELD: dict[str, dict[str, int | None]] = {"gate_up": {"gate_proj": 0, "up_proj": 1}, "down": {"down_proj": None}}
"""The matrices of each stack, and the parity of their outputs."""


def _matrices(stack: Tensor, name: str, parity: int | None) -> Iterator[View]:
    """A `#` in `name` stands for the number of each expert."""
    experts, inputs, outputs = stack.shape
    selected = stack if parity is None else every_other_column(stack, name, parity)
    for expert in range(experts):
        view_name = name.replace("#", str(expert))
        slices = ((expert, expert + 1), (0, inputs), (0, outputs))
        if isinstance(stack, Mxfp4Stack):
            rows = range(outputs) if parity is None else range(parity, outputs, 2)
            yield View(stack.packed(view_name, expert, rows), stack.name, slices, False, parity, transposed=True)
        else:
            yield View(
                selected.part(view_name, range(expert * inputs, (expert + 1) * inputs)),
                stack.name,
                slices,
                False,
                parity,
            )


class GptOss(Mixture, Layered):
    name: ClassVar[str] = "gpt-oss"
    unlike_linear: ClassVar[str] = "stacks of experts"
    ffn_norm: ClassVar[str] = "post_attention_norm"
    router_source: ClassVar[str] = "mlp.router"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "yarn")
    yarn_settings: ClassVar[tuple[str, ...]] = ("truncate",)
    usual_theta: ClassVar[float] = 1.5e5
    usual_rope: ClassVar[Rope] = Rope(
        rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False
    )
    llama_cpp_period: ClassVar[int | None] = _PERIOD
    mlx_ties: ClassVar[bool] = False

    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: Literal[True] = True
    sliding_window: PositiveInt = 128
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] | None = None
    num_experts: PositiveInt = Field(128, validation_alias=EXPERT_COUNT)
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7

    @property
    def usual_period(self) -> int:
        return _PERIOD

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, View]:
        views = list[View]()
        for name, stack in tensors.items():
            match = _STACK.fullmatch(name)
            if not (match and stack.numeric) or len(stack.shape) < 2:
                continue
            for matrix, parity in _HELD[match["kind"]].items():
                if parity is not None and stack.shape[-1] % 2:
                    continue
                if match["bias"] and parity is not None:
                    half = every_other_column(stack, f"{match['experts']}.{matrix}_bias", parity)
                    views.append(View(half, name, None, False, parity))
                elif not match["bias"] and len(stack.shape) == 3:
                    views += _matrices(stack, f"{match['experts']}.#.{matrix}.weight", parity)
        return {view.tensor.name: view for view in views}

    def refusal(self) -> str | None:
        if self.period != _PERIOD:
            return "llama.cpp's gpt-oss needs layer_types to have full attention in every second layer"
        if (self.swiglu_alpha, self.swiglu_limit) != _USUAL_SWIGLU:
            return "llama.cpp's gpt-oss needs swiglu_alpha to be 1.702 and swiglu_limit 7"
        return None

    def rotary_order(self) -> tuple[int, ...]:
        return ()

    def settings(self) -> Settings:
        keys = super().settings() | {
            "attention.sliding_window": self.sliding_window,
            "expert_feed_forward_length": self.expert_size,
        }
        return keys | ({"rope.scaling.yarn_truncate": self.rope.truncate} if self.rope.rope_type == "yarn" else {})

    def attention_parts(self) -> Iterator[Part]:
        yield from super().attention_parts()
        yield Part("self_attn.sinks", "attn_sinks.weight", (self.num_attention_heads,))

    def feed_forward_parts(self) -> Iterator[Part]:
        for part in super().feed_forward_parts():
            yield part.then(Transposed()) if part.expert else part
        yield Part("mlp.router.bias", "ffn_gate_inp.bias", (self.experts,))
        for role, size in (GATE, self.expert_size), (UP, self.expert_size), (DOWN, self.hidden_size):
            yield Part(f"mlp.experts.{role.name}_proj_bias", f"ffn_{role.name}_exps.bias", (self.experts, size))

    def mlx_refusal(self) -> str | None:
        if cause := super().mlx_refusal():
            return cause
        if (self.swiglu_alpha, self.swiglu_limit) != _USUAL_SWIGLU:
            return "it needs swiglu_alpha to be 1.702 and swiglu_limit 7"
        return None

    def mlx_name(self, name: str) -> str:
        name = re.sub(r"\.experts\.\d+\.", ".experts.", name)
        return re.sub("_proj_bias$", "_proj.bias", name)
