"""Packed weights go through transformers' own loading, which renames them, stacks experts and ties heads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

from ..models.prefixes import Prefixes
from ..runtime.errors import InputError, some
from .packed_weight import PackedWeight
from .settings import refusing

_NEVER_MULTIPLIED = nn.Conv1d, nn.ConvTranspose1d, nn.LayerNorm, nn.RNNBase
"""Their weights would be decoded at first use."""


def device_named(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"the device {device!r} cannot be used: {error}; give device='cpu'") from error


def model_of(container: Path, config: Any, generation: Any, state: Mapping[str, Tensor], device: torch.device) -> Any:
    names = Prefixes(config.to_dict(), headless=True).renamings(state)
    with refusing(f"{container}: its model", "give the config of its source with config="):
        model, report = _class_of(config).from_pretrained(
            None,
            config=config,
            state_dict={names[name]: tensor for name, tensor in state.items()},
            dtype=torch.float32,
            experts_implementation="eager",  # Only the plain loop multiplies by each expert apart.
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
    wrong = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if wrong:
        raise InputError(
            f"{container}: {type(model).__name__} needs {some(wrong)}, which it lacks or holds in another shape; "
            "give a config= whose sizes and `architectures` suit it"
        )
    if generation is not None and model.can_generate():
        model.generation_config = generation
    model.config.name_or_path = model.name_or_path = str(container)
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.save_pretrained = module.push_to_hub = _refuse_saving
    _unpack(model, everything=device.type != "cpu")
    model.requires_grad_(False)
    return model if device.type == "cpu" else model.to(device)


def _class_of(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    # BERT and its relatives have a causal class too, so the masked one comes first.
    kinds = [transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.is_encoder_decoder:
        kinds = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING]
    for kind in (*kinds, transformers.MODEL_MAPPING):
        if type(config) in kind:
            return kind[type(config)]
    raise ValueError(f"it has no model for {config.model_type!r}")


def _unpack(model: nn.Module, everything: bool) -> None:
    """Tied weights stay tied."""
    plain = dict[Tensor, nn.Parameter]()
    for module in model.modules():
        if not (everything or isinstance(module, _NEVER_MULTIPLIED)):
            continue
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, PackedWeight):
                setattr(module, name, plain.setdefault(weight, nn.Parameter(weight.unpacked())))


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise InputError(
        "a model with packed weights cannot be saved by transformers; "
        "copy its container, or run `tensorroll restore CONTAINER -o DIR/` for plain weights"
    )
