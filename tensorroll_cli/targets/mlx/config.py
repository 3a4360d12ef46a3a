"""config.json for mlx-lm, which has other defaults than transformers and ignores some of its newer spellings.

So each setting is written out, as the family has resolved it. A vision model becomes its text model.
"""

from ...models.families import model_type
from ...models.families.mlx_traits import Config
from ...models.language import LanguageModel

_OUTER_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")
"""A vision model has these beside its `text_config`."""
_LEFT_OUT = (
    "rope_parameters",
    "rope_scaling",
    "quantization",
    "quantization_config",
    "per_layer_config",
    "layer_types",
)


def refusal(language: LanguageModel) -> str | None:
    """Why mlx-lm would not load it, or would compute something else from the first tokens on."""
    if language.labels:
        return "it has no classification heads"
    if not (language.head or language.family.mlx_ties):
        return "it needs an lm_head in this architecture"
    return language.family.mlx_refusal()


def _saved_text_config(language: LanguageModel) -> Config:
    saved = language.checkpoint.side_file("config.json")
    text_config = saved.get("text_config")
    if not isinstance(text_config, dict):
        return saved
    return text_config | {key: saved[key] for key in _OUTER_KEYS if saved.get(key) is not None}


def model_config(language: LanguageModel, tied: bool) -> Config:
    family = language.family
    saved = _saved_text_config(language)
    config = {key: value for key, value in saved.items() if key not in _LEFT_OUT}
    config |= dict.fromkeys(family.mlx_nulls)
    config |= {key: value for key, value in vars(family).items() if isinstance(value, int | float | str)}
    config |= {key: saved[key] for key in family.mlx_verbatim if key in saved}
    config |= family.mlx_config()
    source_type = model_type(language.checkpoint.config)
    config |= {"model_type": source_type, "vocab_size": language.embedding.shape[0], "tie_word_embeddings": tied}
    mlx_type = family.mlx_model_type or source_type
    if family.mlx_wraps:
        outer = {key: config[key] for key in _OUTER_KEYS if key in config}
        return outer | {"model_type": mlx_type, "text_config": config}
    return config | {"model_type": mlx_type}
