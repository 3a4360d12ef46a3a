"""Tiny Gemma 3, Phi-3, Mixtral and Qwen3-MoE checkpoints, and transformers as their judge."""

import json

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4, "sliding_window_pattern": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "gemma3_text": {"tokenizer": "sentencepiece-json", **GEMMA},
    "phi3": {"tokenizer": "sentencepiece", "pad_token_id": 0},
    "mixtral": {"tokenizer": "sentencepiece-json", "intermediate_size": 96, **EXPERTS},
    "qwen3_moe": {"tokenizer": "qwen2", "moe_intermediate_size": 32, "head_dim": 32, "norm_topk_prob": True, **EXPERTS},
}


def write(folder, kind, **settings):
    """`gemma3` is the multimodal checkpoint; a kind that ends in `-stacked` has its experts as 3-D tensors."""
    model_type = {"gemma3": "gemma3_text"}.get(kind, kind.removesuffix("-stacked"))
    tiny.write_model(folder, model_type, **FAMILIES[model_type] | settings)
    if model_type == "gemma3_text":
        _as_gemma_tokenizes(folder)
    if kind == "gemma3":
        _add_vision(folder)
    if kind.endswith("-stacked"):
        tensors = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _as_gemma_tokenizes(folder):
    """No space before the text, whitespace among the added tokens, and an image token that has no row."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    spare = [f"<unused{n}>" for n in range(tiny.VOCABULARY - tokenizer.get_vocab_size() - 1)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", *spare)])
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


def logits(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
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
