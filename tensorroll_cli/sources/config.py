"""config.json, as the language model in it sees it."""

from typing import Any

from ..runtime.errors import InputError
from . import Checkpoint
from .safetensors.fp8 import scheme_of


def full_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The top level, overridden by `text_config`; or nothing. Refuses what is not a full model in floats."""
    model, config = checkpoint.source.model, checkpoint.side_file("config.json")
    if not config and (adapter := checkpoint.side_file("adapter_config.json")):
        raise InputError(
            f"{model} is a LoRA adapter for {adapter.get('base_model_name_or_path')}, not a full model; "
            "merge it into that model (peft's `merge_and_unload`) and give the result"
        )
    if isinstance(nested := config.get("text_config"), dict):
        config |= nested
    if (quantization := checkpoint.quantization) and not scheme_of(quantization, checkpoint.folder / "config.json"):
        method = quantization.get("quant_method", "bitsandbytes" if "load_in_4bit" in quantization else "unnamed")
        raise InputError(f"{model} is already quantized ({method}); give its F32, F16 or BF16 original")
    return {key: value for key, value in config.items() if key != "quantization_config"}


def refuse_quantized(checkpoint: Checkpoint) -> None:
    """By the names of its tensors, for a checkpoint that came without its config."""
    for name in checkpoint.tensors:
        if name.endswith((".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".weight.absmax")):
            raise InputError(
                f"{checkpoint.source.model} is already quantized (it has {name}); give its F32, F16 or BF16 original"
            )


def language_config(checkpoint: Checkpoint) -> dict[str, Any]:
    if config := full_config(checkpoint):
        return config
    _ = checkpoint.tensors  # A fault in the weights themselves is the more useful thing to hear.
    raise InputError(f"{checkpoint.folder}: no config.json beside the weights; copy it from the model's source")
