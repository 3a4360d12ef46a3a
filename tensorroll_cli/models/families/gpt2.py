"""GPT-2, whose checkpoints store each matrix as [inputs, outputs]."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from ...sources.tensor import Tensor
from ..parameters import ATTENTION_OUT, DOWN, QKV, UP, Part
from ..steps import Transposed
from .base import Family, Settings, linear
from .mlx_traits import Config


class Gpt2(Family):
    name: ClassVar[str] = "gpt2"
    embedding_source: ClassVar[str] = "wte.weight"
    width_keys: ClassVar[tuple[str, ...]] = ("n_inner",)
    layers_source: ClassVar[str] = "h"
    unlike_linear: ClassVar[str] = "Conv1D"
    model_prefix: ClassVar[str] = "transformer."
    mlx_head_refusal: ClassVar[str | None] = "mlx-lm's GPT-2 has no head but its embedding"

    hidden_size: PositiveInt = Field(768, validation_alias=AliasChoices("n_embd", "hidden_size"))
    num_hidden_layers: PositiveInt = Field(12, validation_alias=AliasChoices("n_layer", "num_hidden_layers"))
    n_head: PositiveInt = Field(12, validation_alias=AliasChoices("n_head", "num_attention_heads"))
    n_positions: PositiveInt = Field(1024, validation_alias=AliasChoices("n_positions", "max_position_embeddings"))
    n_inner: PositiveInt | None = None
    layer_norm_epsilon: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True
    # llama.cpp has no keys for these: it can only do what GPT-2 itself does.
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    @property
    def inner(self) -> int:
        return self.n_inner or 4 * self.hidden_size

    def settings(self) -> Settings:
        return {
            "block_count": self.layers,
            "context_length": self.n_positions,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.inner,
            "attention.head_count": self.n_head,
            "attention.layer_norm_epsilon": self.layer_norm_epsilon,
        }

    def _norm(self, source: str, name: str) -> Iterator[Part]:
        yield Part(f"{source}.weight", f"{name}.weight", (self.hidden_size,))
        yield Part(f"{source}.bias", f"{name}.bias", (self.hidden_size,))

    def layer_parts(self, layer: int) -> Iterator[Part]:
        width = self.hidden_size
        for part in (
            *self._norm("ln_1", "attn_norm"),
            *linear("attn.c_attn", "attn_qkv", (3 * width, width), QKV, bias=True),
            *linear("attn.c_proj", "attn_output", (width, width), ATTENTION_OUT, bias=True),
            *self._norm("ln_2", "ffn_norm"),
            *linear("mlp.c_fc", "ffn_up", (self.inner, width), UP, bias=True),
            *linear("mlp.c_proj", "ffn_down", (width, self.inner), DOWN, bias=True),
        ):
            yield part.then(Transposed()) if len(part.shape) == 2 else part

    def outer_parts(self) -> Iterator[Part]:
        yield Part("wpe.weight", "position_embd.weight", (self.n_positions, self.hidden_size))
        yield from self._norm("ln_f", "output_norm")

    def mlx_refusal(self) -> str | None:
        return None if self.inner == 4 * self.hidden_size else "it needs n_inner to be 4 times n_embd"

    def mlx_config(self) -> Config:
        return {"n_embd": self.hidden_size, "n_layer": self.layers, "n_ctx": self.n_positions}

    @classmethod
    def is_in_mlx_layout(cls, tensor: Tensor) -> bool:
        """mlx-lm keeps the names, and turns the matrices to [outputs, inputs]."""
        shape = tensor.shape
        return tensor.name.endswith(".attn.c_attn.weight") and len(shape) == 2 and shape[0] == 3 * shape[1]
