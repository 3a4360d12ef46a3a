"""Floats that mlx-lm has rearranged. Some keep their names and sizes, and would pass for the source's."""

import re

from ..runtime.errors import InputError
from ..sources.checkpoint import Checkpoint
from ..sources.tensor import Tensor
from .families import FAMILIES
from .families.base import Family

_RENAMED = re.compile(r"\.(switch_mlp|switch_glu|embed_q|unembed_out)\.|\.experts\.(gate|up|down)_proj\.(weight|bias)$")


def _is_rearranged(tensor: Tensor, family: type[Family]) -> bool:
    shape = tensor.shape
    if tensor.name.endswith("conv1d.weight"):  # Where it has turned Qwen3.5's, it has also added 1 to the norms.
        return len(shape) == 3 and shape[1] > shape[2] == 1
    return bool(_RENAMED.search(tensor.name)) or family.is_in_mlx_layout(tensor)


def refuse_mlx_layout(checkpoint: Checkpoint) -> None:
    family = FAMILIES.get(str(checkpoint.config.get("model_type")), Family)
    for tensor in checkpoint.tensors.values():
        if _is_rearranged(tensor, family):
            raise InputError(
                f"{checkpoint.source.model}: {tensor.name} is laid out for MLX, and not as transformers has it; give "
                "the checkpoint that this folder was converted from, with --lora for an adapter of `mlx_lm.lora`"
            )
