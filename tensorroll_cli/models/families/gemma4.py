"""Gemma 4's text model: two sizes of head, layers that reuse earlier keys, an embedding for each layer, and experts."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ...runtime import limits
from ...runtime.documents import ExternalDocument
from ...sources.tensor import Tensor
from ..parameters import ATTENTION_OUT, DOWN, KEY, LAYER_EMBEDDING, QUERY, ROUTER, UP, VALUE, Part, Role, View
from .base import Settings, gated, linear, stacked
from .llama import Layered
from .mlx_traits import Config
from .rope import Share
from .views import unstacked

_STACK = re.compile(r"(?P<experts>.*\.layers\.\d+\.experts)\.(?P<matrix>gate_up_proj|down_proj)")
_KEYS = r"layers\.\d+\.self_attn\.[kv]_(proj|norm)\.weight$"
_LAYER_INPUT = Role("layer_input")
_NEVER = 1e30
"""A frequency that is divided by this does not rotate."""


class _LocalRope(ExternalDocument):
    rope_type: Literal["default"] = "default"
    rope_theta: PositiveFloat = 1e4
    partial_rotary_factor: Literal[1] | None = None


class _GlobalRope(ExternalDocument):
    rope_type: Literal["proportional"] = "proportional"
    rope_theta: PositiveFloat = 1e6
    partial_rotary_factor: Share = 1
    factor: Literal[1] | None = None


class _Ropes(ExternalDocument):
    sliding_attention: _LocalRope = _LocalRope()
    full_attention: _GlobalRope = _GlobalRope(partial_rotary_factor=0.25)


class _Heads(ExternalDocument):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4(Layered):
    name: ClassVar[str] = "gemma4"
    spare: ClassVar[Mapping[str, str]] = {_KEYS: "its layer reuses the keys and values of an earlier one"}
    visible_tokens: ClassVar[tuple[str, ...]] = (
        *(
            spelling.format(word)
            for word in ("channel", "tool_call", "tool_response")
            for spelling in ("<|{}>", "<{}|>")
        ),
        '<|"|>',
    )
    llama_cpp_tokenizer: ClassVar[str | None] = "gemma4"
    mlx_nulls: ClassVar[tuple[str, ...]] = ("final_logit_softcapping",)

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 30
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    hidden_activation: Literal["gelu_pytorch_tanh", "gelu_new"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False
    use_bidirectional_attention: Literal["vision"] | None = None
    final_logit_softcapping: PositiveFloat | None = None
    sliding_window: PositiveInt = 512
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] | None = None
    ropes: _Ropes = _Ropes()
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _Heads] | None = None
    """The newer spelling of the two above."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size: PositiveInt = 262144
    vocab_size_per_layer_input: PositiveInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_layer_type(cls, config: dict[str, object]) -> dict[str, object]:
        """Gemma reads `hidden_activation`, and never `hidden_act`."""
        given = config.get("rope_parameters")
        ropes = {"ropes": given} if given else {}
        return {key: value for key, value in config.items() if key not in ("hidden_act", "rope_parameters")} | ropes

    @model_validator(mode="after")
    def _whole(self) -> Self:
        limits.HEAD_SIZE.check("it", self.heads(self.layers - 1)[0])
        if self.enable_moe_block and not (self.moe_intermediate_size and 0 < (self.top_k_experts or 0) <= self.experts):
            raise ValueError(
                "enable_moe_block needs moe_intermediate_size, num_experts, and top_k_experts of at most that"
            )
        return self

    @property
    def usual_period(self) -> int:
        return 6

    def is_full(self, layer: int) -> bool:
        """transformers makes the last layer so, whatever the config says."""
        return layer == self.layers - 1 or super().is_full(layer)

    @property
    def experts(self) -> int:
        return (self.num_experts or 0) if self.enable_moe_block else 0

    @property
    def _own_keys(self) -> int:
        """How many layers compute keys and values. The later ones reuse theirs."""
        return self.layers - self.num_kv_shared_layers

    def heads(self, layer: int) -> tuple[int, int]:
        """The size of a layer's heads, and how many of them have keys."""
        stated = (self.per_layer_config or {}).get(layer, _Heads())
        if self.per_layer_config is None and self.is_full(layer):
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            stated = _Heads(head_dim=self.global_head_dim, num_key_value_heads=count)
        return stated.head_dim or self.head_size, stated.num_key_value_heads or self.kv_heads

    def _inner(self, layer: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and layer >= self._own_keys else 1)

    def views(self, tensors: Mapping[str, Tensor]) -> dict[str, View]:
        views = list[View]()
        for name, stack in tensors.items():
            match = _STACK.fullmatch(name)
            if match and len(stack.shape) == 3 and stack.numeric:
                matrices = list(unstacked(stack, match["experts"], [match["matrix"]], module=False))
                views += matrices
                halves = unstacked(stack, match["experts"], ["gate_proj", "up_proj"], module=False)
                if match["matrix"] == "gate_up_proj":
                    views += (half._replace(within=matrices[n // 2].tensor.name) for n, half in enumerate(halves))
        return {view.tensor.name: view for view in views}

    def refusal(self) -> str | None:
        keyed = self._own_keys
        full_size = self.heads(self.layers - 1)[0]
        if any(self.heads(n)[0] != (full_size if self.is_full(n) else self.head_size) for n in range(self.layers)):
            return "llama.cpp's gemma4 needs one head_dim for each type of layer"
        if keyed < 2 or (keyed < self.layers and (self.is_full(keyed - 2) or not self.is_full(keyed - 1))):
            return "llama.cpp's gemma4 needs the layers with keys of their own to end in a sliding one and a full one"
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            return "llama.cpp's gemma4 needs vocab_size_per_layer_input to be vocab_size"
        return None

    def settings(self) -> Settings:
        layers = range(self.layers)
        full_size = self.heads(self.layers - 1)[0]
        keys = super().settings() | {
            "feed_forward_length": _one_or_each([self._inner(layer) for layer in layers]),
            "attention.head_count_kv": _one_or_each([self.heads(layer)[1] for layer in layers]),
            "attention.sliding_window": self.sliding_window,
            "attention.sliding_window_pattern": [not self.is_full(layer) for layer in layers],
            "attention.shared_kv_layers": self.num_kv_shared_layers,
            "rope.freq_base": self.ropes.full_attention.rope_theta,
            "rope.freq_base_swa": self.ropes.sliding_attention.rope_theta,
            "embedding_length_per_layer_input": self.hidden_size_per_layer_input or 0,
            "final_logit_softcapping": self.final_logit_softcapping or 0.0,
        }
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            keys |= {key: full_size, f"{key}_swa": self.head_size}
        if self.experts:
            keys |= {"expert_count": self.experts, "expert_used_count": self.top_k_experts or 0}
            keys["expert_feed_forward_length"] = self.moe_intermediate_size or 0
        return keys

    def constants(self) -> dict[str, tuple[float, ...]]:
        """Full attention rotates only its fastest pairs."""
        size = self.heads(self.layers - 1)[0]
        turning = int(self.ropes.full_attention.partial_rotary_factor * size // 2)
        return {"rope_freqs.weight": (1.0,) * turning + (_NEVER,) * (size // 2 - turning)}

    def norm_before(self, part: Part) -> str | None:
        return "pre_ffw_norm_2" if part.expert and part.role == UP else part.role.norm

    def _norm(self, name: str, standard: str) -> Part:
        return Part(f"{name}.weight", f"{standard}.weight", (self.hidden_size,))

    def layer_parts(self, layer: int) -> Iterator[Part]:
        yield self._norm("input_layernorm", "attn_norm")
        yield from (replace(part, name=f"self_attn.{part.name}") for part in self._attention(layer))
        yield self._norm("post_attention_layernorm", "post_attention_norm")
        yield self._norm("pre_feedforward_layernorm", "ffn_norm")
        yield from gated("mlp", "", self.hidden_size, self._inner(layer))
        yield self._norm("post_feedforward_layernorm", "post_ffw_norm")
        if self.experts:
            yield from self._mixture()
        if size := self.hidden_size_per_layer_input:
            yield from linear("per_layer_input_gate", "inp_gate", (size, self.hidden_size), _LAYER_INPUT, False)
            yield from linear("per_layer_projection", "proj", (self.hidden_size, size), _LAYER_INPUT, False)
            yield self._norm("post_per_layer_input_norm", "post_norm")
        yield Part("layer_scalar", "layer_output_scale.weight", (1,))

    def _attention(self, layer: int) -> Iterator[Part]:
        width = self.hidden_size
        size, kv_heads = self.heads(layer)
        yield from linear("q_proj", "attn_q", (self.num_attention_heads * size, width), QUERY, False)
        yield Part("q_norm.weight", "attn_q_norm.weight", (size,))
        if layer < self._own_keys:
            yield from linear("k_proj", "attn_k", (kv_heads * size, width), KEY, False)
            yield Part("k_norm.weight", "attn_k_norm.weight", (size,))
            if not (self.attention_k_eq_v and self.is_full(layer)):
                yield from linear("v_proj", "attn_v", (kv_heads * size, width), VALUE, False)
        yield from linear("o_proj", "attn_output", (width, self.num_attention_heads * size), ATTENTION_OUT, False)

    def _mixture(self) -> Iterator[Part]:
        """It runs beside the dense block."""
        width = self.hidden_size
        inner = self.moe_intermediate_size or 0
        yield Part("router.proj.weight", "ffn_gate_inp.weight", (self.experts, width), ROUTER)
        yield Part("router.scale", "ffn_gate_inp.scale", (width,))
        yield Part("router.per_expert_scale", "ffn_down_exps.scale", (self.experts,))
        yield self._norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2")
        for part in stacked("experts.#.gate_up_proj", "ffn_gate_up_exps", (2 * inner, width), UP, self.experts):
            yield replace(part, runs=2)
        yield from stacked("experts.#.down_proj", "ffn_down_exps", (width, inner), DOWN, self.experts)
        yield self._norm("post_feedforward_layernorm_1", "post_ffw_norm_1")
        yield self._norm("post_feedforward_layernorm_2", "post_ffw_norm_2")

    def outer_parts(self) -> Iterator[Part]:
        if size := self.hidden_size_per_layer_input:
            table = (self.vocab_size_per_layer_input, self.layers * size)
            projection = (self.layers * size, self.hidden_size)
            yield Part("embed_tokens_per_layer.weight", "per_layer_token_embd.weight", table, LAYER_EMBEDDING)
            yield from linear("per_layer_model_projection", "per_layer_model_proj", projection, _LAYER_INPUT, False)
            yield Part("per_layer_projection_norm.weight", "per_layer_proj_norm.weight", (size,))
        yield from super().outer_parts()

    def mlx_layer_settings(self) -> Config:
        full_size, full_kv_heads = self.heads(self.layers - 1)
        return super().mlx_layer_settings() | {
            "global_head_dim": full_size,
            "num_global_key_value_heads": full_kv_heads,
            "hidden_size_per_layer_input": self.hidden_size_per_layer_input or 0,
        }

    def mlx_rope(self, context: int) -> Config:
        return {"rope_parameters": self.ropes.model_dump(exclude_none=True)}

    def mlx_name(self, name: str) -> str:
        return re.sub(r"\.experts\.\d+\.", ".experts.switch_glu.", name)


class Gemma4Unified(Gemma4):
    """The text model of the variant without encoders. It has neither experts nor an embedding for each layer."""

    mlx_model_type: ClassVar[str | None] = "gemma4_text"

    max_position_embeddings: PositiveInt = 262144
    sliding_window: PositiveInt = 1024
    hidden_size_per_layer_input: NonNegativeInt | None = 0

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, config: dict[str, object]) -> dict[str, object]:
        return {
            key: value
            for key, value in config.items()
            if key not in ("hidden_size_per_layer_input", "enable_moe_block")
        }


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]
