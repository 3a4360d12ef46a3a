"""A model that comes as GGUF, and so in the standard spelling already. One rule serves every architecture."""

import re
from dataclasses import replace
from typing import Self

from ..sources.checkpoint import Checkpoint
from ..sources.gguf.checkpoint import NEARLY_EXACT, GgufCheckpoint
from ..sources.tensor import DTYPE_BITS, Tensor
from .description import Description
from .gguf_floats import READ_AS_FLOATS
from .parameters import (
    ATTENTION_OUT,
    DOWN,
    EMBEDDING,
    EXACT,
    GATE,
    HEAD,
    KEY,
    MATRIX,
    QKV,
    QUERY,
    UP,
    VALUE,
    Expert,
    Parameter,
    View,
)

_ROLES = {"attn_q": QUERY, "attn_k": KEY, "attn_v": VALUE, "attn_qkv": QKV, "attn_output": ATTENTION_OUT}
_ROLES |= {"ffn_gate": GATE, "ffn_up": UP, "ffn_gate_up": UP, "ffn_down": DOWN, "token_embd": EMBEDDING, "output": HEAD}
_NAME = re.compile(r"(?P<stack>.*?blk\.(?P<layer>\d+)\.)?(?P<kind>.*?)(_exps|_shexp)?\.weight")
_SMALLEST_BLOCK = 32


class ConvertedModel(Description):
    has_standard_names, runs_in_transformers = True, False

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.parameters = _parameters_of(checkpoint)

    @classmethod
    def applies_to(cls, checkpoint: Checkpoint) -> bool:
        return isinstance(checkpoint, GgufCheckpoint)

    @classmethod
    def of(cls, checkpoint: Checkpoint, purpose: str) -> Self:
        assert isinstance(checkpoint, GgufCheckpoint)
        return cls(checkpoint)

    @classmethod
    def views_in(cls, checkpoint: Checkpoint) -> dict[str, View]:
        parameters = cls.of(checkpoint, "read").parameters
        return {parameter.source.name: parameter.within for parameter in parameters if parameter.within}


def _is_matrix(tensor: Tensor, has_narrower: bool) -> bool:
    """Whether the runtime only multiplies by it, or looks its rows up, so that it may have any format.

    Where the converter wrote most matrices in 16 bits or fewer, what it kept in F32 it kept for a reason.
    """
    if tensor.dtype == NEARLY_EXACT:
        return tensor.bytes > 0
    shaped = len(tensor.shape) in (2, 3) and tensor.shape[-2] > 1 and tensor.shape[-1] % _SMALLEST_BLOCK == 0
    named = tensor.name.endswith(".weight") and not READ_AS_FLOATS.search(tensor.name)
    return tensor.numeric and shaped and named and not (has_narrower and tensor.dtype == "F32")


def _parameters_of(checkpoint: GgufCheckpoint) -> list[Parameter]:
    """In the order of the file. Each matrix of a stack is a parameter of its own, as it has its own inputs."""
    tensors = checkpoint.tensors
    parameters = []
    has_narrower = any(
        tensor.dtype not in DTYPE_BITS or (tensor.dtype != "F32" and _is_matrix(tensor, False))
        for tensor in checkpoint.stored.values()
    )
    for name, tensor in tensors.items():
        whole = Parameter(name, name, tensor.shape, EXACT, source=tensor)
        parts = _NAME.fullmatch(name)
        if parts and _is_matrix(checkpoint.stored[name], has_narrower):
            role = _ROLES.get(parts["kind"], MATRIX)
            layer = int(parts["layer"]) if parts["layer"] else None
            tied = role == EMBEDDING and "output.weight" not in tensors
            norm = tensors.get("output_norm.weight" if tied or role == HEAD else f"{parts['stack']}{role.norm}.weight")
            fits = norm is not None and norm.numeric and norm.shape == tensor.shape[-1:]
            gain = Parameter(norm.name, norm.name, norm.shape, source=norm) if norm and fits else None
            whole = replace(whole, role=role, layer=layer, gain=gain)
        parameters += _unstacked(whole) if whole.role.matrix and len(whole.shape) == 3 else [whole]
    return parameters


def _unstacked(stack: Parameter) -> list[Parameter]:
    count, rows, columns = stack.shape
    parameters = []
    for number in range(count):
        part = stack.source.part(f"{stack.name}#{number}", range(number * rows, (number + 1) * rows))
        view = View(part, stack.name, ((number, number + 1), (0, rows), (0, columns)))
        parameters.append(replace(stack, shape=part.shape, source=part, within=view, expert=Expert(number, count)))
    return parameters
