"""The parameters of a model that comes as GGUF. One rule serves every architecture."""

import re
from dataclasses import replace

from ..sources.gguf.checkpoint import NEARLY_EXACT, GgufCheckpoint
from ..sources.tensor import DTYPE_BITS, Tensor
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


def _is_matrix(tensor: Tensor, has_narrower: bool) -> bool:
    """Whether the runtime only multiplies by it, or looks its rows up, so that it may have any format.

    Where the converter wrote most matrices in 16 bits or fewer, what it kept in F32 it kept for a reason.
    """
    if tensor.dtype == NEARLY_EXACT:
        return tensor.bytes > 0
    shaped = len(tensor.shape) in (2, 3) and tensor.shape[-2] > 1 and tensor.shape[-1] % _SMALLEST_BLOCK == 0
    named = tensor.name.endswith(".weight") and not READ_AS_FLOATS.search(tensor.name)
    return tensor.numeric and shaped and named and not (has_narrower and tensor.dtype == "F32")


def parameters_of(checkpoint: GgufCheckpoint) -> list[Parameter]:
    """In the order of the file. Each matrix of a stack is a parameter of its own, as it has its own inputs."""
    tensors, found = checkpoint.tensors, []
    has_narrower = any(
        tensor.dtype not in DTYPE_BITS or (tensor.dtype != "F32" and _is_matrix(tensor, False))
        for tensor in checkpoint.stored.values()
    )
    for name, tensor in tensors.items():
        whole, parts = Parameter(name, name, tensor.shape, EXACT, source=tensor), _NAME.fullmatch(name)
        if parts and _is_matrix(checkpoint.stored[name], has_narrower):
            role, layer = _ROLES.get(parts["kind"], MATRIX), int(parts["layer"]) if parts["layer"] else None
            tied = role == EMBEDDING and "output.weight" not in tensors
            norm = tensors.get("output_norm.weight" if tied or role == HEAD else f"{parts['stack']}{role.norm}.weight")
            fits = norm is not None and norm.numeric and norm.shape == tensor.shape[-1:]
            gain = Parameter(norm.name, norm.name, norm.shape, source=norm) if norm and fits else None
            whole = replace(whole, role=role, layer=layer, gain=gain)
        found += _unstacked(whole) if whole.role.matrix and len(whole.shape) == 3 else [whole]
    return found


def _unstacked(stack: Parameter) -> list[Parameter]:
    (count, rows, columns), found = stack.shape, []
    for number in range(count):
        part = stack.source.part(f"{stack.name}#{number}", range(number * rows, (number + 1) * rows))
        view = View(part, stack.name, ((number, number + 1), (0, rows), (0, columns)))
        found.append(replace(stack, shape=part.shape, source=part, within=view, expert=Expert(number, count)))
    return found
