"""Tiny checkpoints of the families beyond llama's near relatives, and transformers as their judge."""

import json
import re
from copy import deepcopy

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4, "sliding_window_pattern": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 4.0}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16, "layer_types": ["mamba", "attention"]}
AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"tokenizer": "qwen35", "head_dim": 64, "full_attention_interval": 2, "rope_parameters": AXES}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "n_shared_experts": 2}
LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
MSCALE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 4, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 3.0}
UNIFIED = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4 |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": tiny.VOCABULARY}
FAMILIES = {
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "granitemoehybrid": GRANITE | LOCAL_EXPERTS | MAMBA | {"shared_intermediate_size": 32},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96},
    "qwen3": {"tokenizer": "qwen2", "head_dim": 16},
    "gemma4_text": {
        "tokenizer": "sentencepiece-json",
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        **GEMMA4,
    },
    "gemma4_unified_text": {"tokenizer": "sentencepiece-json", **UNIFIED},
    "mistral": {"tokenizer": "tekken", "sliding_window": None},
    "ministral3": {"tokenizer": "tekken", "head_dim": 32, "rope_parameters": MSCALE | {"llama_4_scaling_beta": 0.1}},
    "glm4_moe": {"tokenizer": "llama-bpe", "head_dim": 32, "attention_bias": True, "use_qk_norm": True, **ROUTED},
    "deepseek_v3": {
        "tokenizer": "deepseek-v3",
        "num_key_value_heads": 4,
        "rope_parameters": MSCALE,
        **LATENT,
        **ROUTED,
    },
    "gpt_oss": {"tokenizer": "gpt-4o", "head_dim": 32, "sliding_window": 4, "rope_parameters": YARN, **LOCAL_EXPERTS},
    "gemma3_text": {"tokenizer": "sentencepiece-json", **GEMMA},
    "phi3": {"tokenizer": "sentencepiece", "pad_token_id": 0},
    "mixtral": {"tokenizer": "sentencepiece-json", "intermediate_size": 96, **EXPERTS},
    "qwen3_moe": {"tokenizer": "qwen2", "moe_intermediate_size": 32, "head_dim": 32, "norm_topk_prob": True, **EXPERTS},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4}
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
    "qwen3_vl": ("qwen3", _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma4": (
        "gemma4_text",
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 4, "patch_size": 2},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 4, "output_proj_dims": 32},
    ),
    "mistral3": ("ministral3", _TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 4}),
    "mistral3-older": ("mistral", _TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 4}),
}
"""Vision models: the family that their text model is generated as, and the config of their tower."""


def write(folder, kind, **settings):
    """`gemma3` is the multimodal checkpoint; a kind that ends in `-stacked` has its experts as 3-D tensors, one in
    `-mxfp4` has them packed, and one in `-drafting` has a layer for multi-token prediction."""
    plain = re.sub("-(stacked|mxfp4|drafting)", "", kind)
    model_type = WRAPPERS[plain][0] if plain in WRAPPERS else {"gemma3": "gemma3_text"}.get(plain, plain)
    tiny.write_model(folder, model_type, **deepcopy(FAMILIES[model_type] | settings))
    tiny.edit_weights(folder, _vary_buffers)
    if plain in WRAPPERS:
        _wrap(folder, plain.removesuffix("-older"), WRAPPERS[plain][1])
    if kind.endswith("-mxfp4"):
        tiny.edit_weights(folder, _pack_experts)
        tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    if kind.endswith("-drafting"):
        tiny.edit_weights(folder, add_draft)
    if model_type.startswith("gemma") and (folder / "tokenizer.json").exists():
        _as_gemma_tokenizes(folder, image_token=model_type == "gemma3_text")
    if kind == "gemma3":
        _add_vision(folder)
    if kind.endswith("-stacked"):
        tensors = load(folder).state_dict()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _vary_buffers(tensors):
    for name, values in tensors.items():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            values += torch.rand(values.shape) / 4


def _wrap(folder, model_type, tower):
    text = load(folder)
    settings = text.config.to_dict()
    if model_type == "qwen3_vl":
        settings |= {"model_type": "qwen3_vl_text", "rope_parameters": dict(AXES)}
    settings.pop("architectures")
    tied = {"tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(model_type, text_config=settings, vision_config=dict(tower), **tied)
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=text.dtype)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)


def _pack_experts(tensors):
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)


def add_draft(tensors):
    """Qwen has it under `mtp`, and the others after their last layer."""
    qwen = any("linear_attn" in name for name in tensors)
    for name in [name for name in tensors if ".layers.1." in name]:
        tensors[re.sub(r".*\.layers\.1", "mtp.layers.0" if qwen else "model.layers.2", name)] = tensors[name].clone()
    tensors["mtp.fc.weight" if qwen else "model.layers.2.eh_proj.weight"] = torch.zeros(64, 128)
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm") if qwen else ("enorm", "hnorm", "shared_head.norm")
    tensors |= {f"{'mtp' if qwen else 'model.layers.2'}.{name}.weight": torch.ones(64) for name in norms}
    if not qwen:
        tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.2.shared_head.head.weight"] = tensors["model.embed_tokens.weight"].clone()


def nest_names(tensors):
    """As some trainers save a vision model."""
    for name in list(tensors):
        nested = name.replace("model.language_model.", "model." + "language_model." * 3)
        tensors[nested.replace("model.visual.", "model.language_model.visual.")] = tensors.pop(name)


def _as_gemma_tokenizes(folder, image_token):
    """No space before the text, whitespace among the added tokens, and perhaps an image token that has no row."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_special_tokens(["<|channel>", "<channel|>", "<|turn>"] * (not image_token))
    spare = [f"<unused{n}>" for n in range(tiny.VOCABULARY - tokenizer.get_vocab_size() - 1)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", *spare)])
    if image_token:
        tokenizer.add_special_tokens(["<image_soft_token>"])
        assert tokenizer.token_to_id("<image_soft_token>") == tiny.VOCABULARY
    tokenizer.save(str(folder / "tokenizer.json"))


def _add_vision(folder):
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config).to(text.dtype)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder)
    # As on the Hub, only what differs from the defaults is written.
    saved = json.loads((folder / "config.json").read_text())["text_config"]
    usual = transformers.Gemma3TextConfig().to_dict()
    nested = {key: value for key, value in saved.items() if usual.get(key) != value}
    tiny.edit_json(folder / "config.json", text_config=nested)


def load(folder, **options):
    config = json.loads((folder / "config.json").read_text())
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    if config.get("quantization_config") == {"quant_method": "mxfp4"}:
        return _with_unpacked_experts(folder, config).to(options.get("dtype"))
    return kind.from_pretrained(folder, **options)


def _with_unpacked_experts(folder, config):
    """By transformers' own decoder. Its loader asks for kernels that only a GPU has."""
    tensors, settings = source(folder), {key: one for key, one in config.items() if key != "quantization_config"}
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    model.load_state_dict(tensors)
    return model.eval()


def logits(folder, ids):
    model = load(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def restored(cli, artifact):
    cli("restore", artifact, "-o", path := artifact.with_name(f"{artifact.stem}-back.safetensors"))
    return load_file(path)


def source(folder):
    return load_file(folder / "model.safetensors")


def write_text(folder):
    (path := folder / "text.txt").write_text("".join(tiny.CORPUS))
    return path
