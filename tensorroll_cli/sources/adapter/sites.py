"""Where in a checkpoint lies the matrix that a running model had under some name.

An adapter has the names of the model that trained it. Those depend on the library, its release and the class.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..tensor import Tensor

HEAD = "lm_head.weight"
EMBEDDING = re.compile(r"(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings)\.weight")
_SPELLINGS = {
    r"^((model|transformer|language_model|_orig_mod)\.)+": "",
    r"^vision_tower\.vision_model\.": "vision_tower.",
    r"^(vision_embedder|embed_vision\.multimodal_embedder)\.": "embed_vision.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.layer\.": ".router.",
    r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
}
_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<matrix>gate|up|down)_proj\.weight")
_DENSE = re.compile(r"(?P<layer>.*)\.mlp\.(?P<matrix>gate|up|down)_proj\.weight")
_CONV1D = ("gpt2", "openai-gpt", "imagegpt")
"""Their layers hold matrices as [inputs, outputs]. peft goes by the module, whatever `fan_in_fan_out` says."""
_TRANSPOSED_STACKS = ("gpt_oss", "llama4", "llama4_text")
"""Their stacks are [experts, inputs, outputs]."""


def common_name(name: str) -> str:
    """The same for all the names of one weight."""
    for pattern, text in _SPELLINGS.items():
        name = re.sub(pattern, text, name)
    return name


class Site(NamedTuple):
    """A matrix within a tensor."""

    tensor: str
    rows: range | None = None
    """Every axis but the last counts as rows. None is the whole tensor."""
    transposed: bool = False
    """Whether it is [inputs, outputs]."""
    outputs: slice | None = None
    """Those that are its own, where it shares its rows with another matrix."""


class Sites:
    def __init__(self, tensors: Mapping[str, Tensor], model_type: object) -> None:
        self._tensors, self._model_type = tensors, model_type
        self.names = {common_name(name): name for name in tensors}
        self.stacks_are_transposed = model_type in _TRANSPOSED_STACKS

    def tensor(self, name: str) -> Tensor | None:
        return self._tensors.get(name) or self._tensors.get(self.names.get(common_name(name), ""))

    def of(self, name: str) -> Site | None:
        """Of a module's weight."""
        common = common_name(name)
        if tensor := self.tensor(name):
            in_layer = common != HEAD and common.startswith("h.")
            return Site(tensor.name, transposed=in_layer and self._model_type in _CONV1D)
        if expert := _EXPERT.fullmatch(common):
            return self._in_stack(expert["experts"], int(expert["number"]), expert["matrix"])
        if dense := _DENSE.fullmatch(common):
            return self._in_shared_mlp(dense["layer"], dense["matrix"])
        return None

    def _in_stack(self, experts: str, number: int, matrix: str) -> Site | None:
        stack = self.tensor(f"{experts}.{'down' if matrix == 'down' else 'gate_up'}_proj")
        if not stack or len(stack.shape) != 3 or number >= stack.shape[0]:
            return None
        _, height, width = stack.shape
        rows = range(number * height, (number + 1) * height)
        if matrix == "down":
            return Site(stack.name, rows, self.stacks_are_transposed)
        if self._model_type == "gpt_oss":  # Its gates and ups come in turn.
            return Site(stack.name, rows, True, slice(int(matrix == "up"), None, 2))
        if self.stacks_are_transposed:
            return Site(stack.name, rows, True, slice(width // 2) if matrix == "gate" else slice(width // 2, None))
        return Site(stack.name, _half(rows, matrix))

    def _in_shared_mlp(self, layer: str, matrix: str) -> Site | None:
        """mlx-lm makes a plain feed-forward block of a Granite's without experts."""
        whole = self.tensor(f"{layer}.shared_mlp.{'output' if matrix == 'down' else 'input'}_linear.weight")
        if not whole:
            return None
        return Site(whole.name, None if matrix == "down" else _half(range(whole.shape[0]), matrix))


def _half(rows: range, matrix: str) -> range:
    middle = len(rows) // 2
    return rows[:middle] if matrix == "gate" else rows[middle:]
