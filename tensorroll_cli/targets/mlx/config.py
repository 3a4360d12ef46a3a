"""config.json for mlx-lm, which has other defaults than transformers and ignores some of its newer spellings.

So each setting is written out, as the family has resolved it. A vision model becomes its text model.
"""

import math
from typing import Any

from ...models.families import model_type
from ...models.families.base import Family
from ...models.families.deepseek import DeepseekV3
from ...models.families.gemma import Gemma3
from ...models.families.gemma4 import Gemma4
from ...models.families.glm import Glm4Moe
from ...models.families.gpt2 import Gpt2
from ...models.families.gpt_oss import GptOss
from ...models.families.granite import Granite, GraniteHybrid
from ...models.families.llama import Layered, Llama
from ...models.families.ministral import Ministral3
from ...models.families.mixtures import Mixtral, Mixture, Qwen3Moe
from ...models.families.phi import Phi3
from ...models.families.qwen import Qwen2, Qwen3
from ...models.families.qwen35 import Qwen35
from ...models.families.routed import Routed
from ...models.language import LanguageModel
from .context import context_of, long_rope_of

Config = dict[str, Any]
_TYPES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe", "qwen3_vl_text": "qwen3"}
_TYPES |= {"gemma4_unified_text": "gemma4_text"}
_OF_WRAPPERS = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")
_LEFT_OUT = (
    "rope_parameters",
    "rope_scaling",
    "quantization",
    "quantization_config",
    "per_layer_config",
    "layer_types",
)


def ties(family: Family) -> bool:
    """Whether mlx-lm can use the embedding as its head."""
    return not isinstance(family, Routed | GptOss)


def refusal(language: LanguageModel) -> str | None:
    """Why mlx-lm would not load it, or would compute something else from the first tokens on."""
    family = language.family
    if language.labels:
        return "it has no classification heads"
    if not (language.head or ties(family)):
        return "it needs an lm_head in this architecture"
    if isinstance(family, Granite | Mixtral) and family.head_size * family.num_attention_heads != family.hidden_size:
        return "it needs head_dim to be hidden_size over num_attention_heads in this architecture"
    if isinstance(family, Mixtral | Qwen3Moe | Glm4Moe | GraniteHybrid) and family.rope.rope_type not in (
        "default",
        "dynamic",
    ):
        return f"it has no {family.rope.rope_type} RoPE in this architecture"
    if isinstance(family, Llama) and (key := _misread_scaling(family)):
        return f"it does not scale RoPE by this {key}"
    if isinstance(family, Llama) and family.rope.rope_type == "yarn" and not family.rope.truncate:
        return (
            "it ignores YaRN's `truncate: false`, and so rotates at other frequencies (to accept those, set it to true)"
        )
    if isinstance(family, Gpt2) and family.inner != 4 * family.hidden_size:
        return "it needs n_inner to be 4 times n_embd"
    if isinstance(family, GraniteHybrid) and family.period != 1 and family.mamba_n_groups > 1:
        return "it needs mamba_n_groups to be 1"
    if isinstance(family, Routed) and family.norm_topk_prob and family.num_experts_per_tok == 1:
        return "it ignores norm_topk_prob where a token takes one expert"
    if isinstance(family, Qwen2 | Qwen3) and family.window:
        return "it has no sliding window in this architecture"
    if isinstance(family, DeepseekV3) and not family.rope_interleave:
        return "it needs rope_interleave to be true"
    if isinstance(family, GptOss) and (family.swiglu_alpha, family.swiglu_limit) != (1.702, 7):
        return "it needs swiglu_alpha to be 1.702 and swiglu_limit 7"
    if isinstance(family, Qwen35) and not (family.period or 0) > 1:
        return "it needs layers of linear attention, and full attention at even intervals"
    if isinstance(family, Gemma3) and family.uneven:
        return "it needs layer_types to have full attention at even intervals"
    return None


def _misread_scaling(family: Llama) -> str | None:
    """The key by which transformers would scale queries and keys otherwise."""
    rope = family.rope
    if isinstance(family, Phi3):
        return None if rope.rope_type == "default" or long_rope_of(family) else "attention_factor"
    if rope.rope_type != "yarn":
        return None
    ratio = rope.growth(1 if rope.mscale is None else rope.mscale) / rope.growth(rope.mscale_all_dim or 0)
    wanted = rope.attention_factor or (ratio if rope.mscale and rope.mscale_all_dim else rope.growth())
    return (
        None if math.isclose(ratio, wanted, rel_tol=1e-4) else "attention_factor" if rope.attention_factor else "mscale"
    )


def _rope(family: Llama) -> Config:
    rope = family.rope
    kind = rope.rope_type
    stated = rope.model_dump(exclude_unset=True, exclude_none=True) | {"rope_type": kind, "type": kind}
    if kind in ("yarn", "llama3"):
        stated.setdefault(
            "original_max_position_embeddings", family.max_position_embeddings if kind == "yarn" else 8192
        )
    if isinstance(family, Qwen35 | Ministral3):
        return {"rope_parameters": stated | {"rope_theta": family.theta, "partial_rotary_factor": family.rotary_share}}
    stated.pop("rope_theta", None)
    share = {"partial_rotary_factor": family.rotary_share} if family.rotates_part else {}
    if stretched := long_rope_of(family):  # mlx-lm reads only `long_factor`.
        kind, original = "longrope", {"original_max_position_embeddings": stretched.original}
        stated = {"rope_type": kind, "type": kind, "short_factor": rope.short_factor, "long_factor": rope.short_factor}
        return {"rope_theta": family.theta, "rope_scaling": stated, **share, **original}
    return {"rope_theta": family.theta, "rope_scaling": None if kind == "default" else stated, **share}


def _layers(family: Llama) -> Config:
    """What kind each is."""
    layers = range(family.layers)
    if isinstance(family, GraniteHybrid):
        return {"layer_types": ["attention" if family.is_full(n) else "mamba" for n in layers]}
    if isinstance(family, Qwen35):
        return {"full_attention_interval": family.period}
    if isinstance(family, Layered):
        return {"layer_types": ["full_attention" if family.is_full(n) else "sliding_attention" for n in layers]}
    if isinstance(family, Gemma3):
        theta = (family.local_rope and family.local_rope.rope_theta) or family.rope_local_base_freq
        return {"sliding_window_pattern": family.period, "rope_local_base_freq": theta}
    return {}


def _settings(family: Family) -> Config:
    if isinstance(family, Gpt2):
        return {"n_embd": family.hidden_size, "n_layer": family.layers, "n_ctx": family.n_positions}
    assert isinstance(family, Llama)
    keys = {"num_key_value_heads": family.kv_heads, "max_position_embeddings": context_of(family)} | _layers(family)
    keys |= {} if isinstance(family, DeepseekV3) else {"head_dim": family.head_size}
    if isinstance(family, Gemma4):
        size, heads = family.heads(family.layers - 1)
        keys |= {"global_head_dim": size, "num_global_key_value_heads": heads}
        keys |= {"hidden_size_per_layer_input": family.hidden_size_per_layer_input or 0}
        return keys | {"rope_parameters": family.ropes.model_dump(exclude_none=True)}
    if isinstance(family, Mixture):
        keys |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), family.experts)
    if isinstance(family, Qwen3Moe):
        keys["mlp_only_layers"] = []
    if isinstance(family, Routed):
        keys |= {"n_group": family.n_group or 1, "topk_group": family.topk_group or 1}
    if isinstance(family, GraniteHybrid):
        least, most = family.time_step_limit or (0.0, None)
        keys["time_step_limit"] = least, min(most, 1e30) if isinstance(most, int | float) else 1e30
        keys["position_embedding_type"] = "rope" if family.position_embedding_type == "rope" else "nope"
        keys["mamba_d_head"] = family.state_width // family.mamba_n_heads
        keys |= {} if family.experts else {"intermediate_size": family.shared_intermediate_size}
    return keys | _rope(family)


def model_config(language: LanguageModel, tied: bool) -> Config:
    family, saved = language.family, language.checkpoint.side_file("config.json")
    if isinstance(text := saved.get("text_config"), dict):
        saved = text | {key: saved[key] for key in _OF_WRAPPERS if saved.get(key) is not None}
    resolved = {key: one for key, one in vars(family).items() if isinstance(one, int | float | str)}
    if isinstance(family, Gemma3):  # mlx-lm has transformers read this file too, which takes no 256.0 for 256.
        resolved["query_pre_attn_scalar"] = saved.get("query_pre_attn_scalar", family.query_pre_attn_scalar)
    nulls = {"final_logit_softcapping": None} if isinstance(family, Gemma4) else {}
    nulls |= {"q_lora_rank": None} if isinstance(family, DeepseekV3) else {}
    kind = model_type(language.checkpoint.config)
    config = {key: one for key, one in saved.items() if key not in _LEFT_OUT} | nulls | resolved | _settings(family)
    config |= {"model_type": kind, "vocab_size": language.embedding.shape[0], "tie_word_embeddings": tied}
    if isinstance(family, Qwen35):
        return {key: config[key] for key in _OF_WRAPPERS if key in config} | {
            "model_type": _TYPES[kind],
            "text_config": config,
        }
    return config | {"model_type": _TYPES.get(kind, kind)}
