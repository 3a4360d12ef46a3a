"""Floats that mlx-lm has rearranged. Some keep their names and sizes, and would pass for the source's."""

import re

from ..runtime.errors import InputError
from ..sources.checkpoint import Checkpoint
from ..sources.tensor import Tensor

_RENAMED = re.compile(r"\.(switch_mlp|switch_glu|embed_q|unembed_out)\.|\.experts\.(gate|up|down)_proj\.(weight|bias)$")


def _is_rearranged(tensor: Tensor, model_type: object) -> bool:
    name, shape = tensor.name, tensor.shape
    if name.endswith("conv1d.weight"):  # Where it has turned Qwen3.5's, it has also added 1 to the norms.
        return len(shape) == 3 and shape[1] > shape[2] == 1
    if name.endswith(".attn.c_attn.weight") and model_type == "gpt2":
        return len(shape) == 2 and shape[0] == 3 * shape[1]
    return bool(_RENAMED.search(name)) or (model_type == "granitemoehybrid" and ".mlp.gate_proj." in name)


def refuse_mlx_layout(checkpoint: Checkpoint) -> None:
    model_type = checkpoint.config.get("model_type")
    for tensor in checkpoint.tensors.values():
        if _is_rearranged(tensor, model_type):
            raise InputError(
                f"{checkpoint.source.model}: {tensor.name} is laid out for MLX, and not as transformers has it; give "
                "the checkpoint that this folder was converted from, with --lora for an adapter of `mlx_lm.lora`"
            )
