"""A checkpoint's model as transformers builds it, without its weights. Code that comes with a checkpoint never runs."""

from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.initialization import no_init_weights

from ..models import Model
from ..models.families import model_type
from ..models.mlx_layout import refuse_mlx_layout
from ..runtime.errors import InputError

_KINDS = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
_REMEDIES = "quantize it by its weights alone", "`restore -o DIR/` gives a folder to try on your own task"


def _absent(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def empty_model(model: Model, purpose: str) -> Any:
    """In F32, with its parameters on the meta device. `purpose` ends the refusal "it cannot be ..."."""
    checkpoint, path = model.checkpoint, model.checkpoint.folder / "config.json"
    # A family of ours names a fault in the checkpoint best, and lets the embedding decide the vocabulary's size.
    language = model.language(purpose) if model.has_family or not checkpoint.config else None
    refuse_mlx_layout(checkpoint)
    settings = transformers.PreTrainedConfig._decode_special_floats(deepcopy(checkpoint.side_file("config.json")))
    name = settings.pop("model_type", None) or model_type(checkpoint.config)
    for level in (settings, *filter(None, [settings.get("text_config")])):
        level.pop("quantization_config", None)
        level |= {"vocab_size": language.embedding.shape[0], "pad_token_id": 0} if language else {}
    refused = f"{model.source.model}: the architecture {name!r} cannot be {purpose}"
    if name not in transformers.CONFIG_MAPPING:
        remedy = "upgrade it, or give llama-imatrix's file with --imatrix"
        raise InputError(f"{refused}: transformers lacks it, and a checkpoint's own code is never run; {remedy}")
    try:
        config = transformers.AutoConfig.for_model(name, **settings)
        classes = [kind[type(config)] for kind in _KINDS if type(config) in kind]
        # BERT and its relatives have a causal class too, for configs that ask for it.
        encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if not classes or encoder or config.is_encoder_decoder:
            raise InputError(f"{refused}, which needs a causal language model; {_REMEDIES[purpose == 'evaluated']}")
        config = config if isinstance(config, classes[0].config_class) else config.get_text_config()
        with no_init_weights(), register_module_parameter_registration_hook(_absent):  # type: ignore[arg-type]
            # Only the plain loop over experts multiplies by each one apart.
            return classes[0]._from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    except InputError:
        raise
    except Exception as error:  # Its validators raise many kinds.
        raise InputError(f"{path}: transformers refuses it: {error}") from error
