"""Each family's GGUF file against the one that llama.cpp's converter writes: every tensor, and every key."""

import json
import re
import subprocess
import sys
from pathlib import Path

import families
import gguf
import numpy as np
import pytest
import tiny
from models import test_families, test_newer_families
from outside import converter
from targets import test_llama_cpp
from tokenizers import Tokenizer, decoders

import tensorroll_cli as tensorroll
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.models.families import FAMILIES
from tensorroll_cli.models.language import family_of

PLAIN = {name: test_llama_cpp.MODELS[name] for name in ("llama-3", "llama-biases", "llama-yarn", "mistral", "qwen3")}
PLAIN |= {"qwen2": test_llama_cpp.MODELS["qwen2-yarn"], "gpt2": {"n_ctx": 256, "tie_word_embeddings": False}}
OTHERS = test_families.MODELS | test_newer_families.MODELS
# The converter takes only a tokenizer.model for these, and only experts that were saved apart for those.
OTHERS |= {name: OTHERS[name] | {"tokenizer": "sentencepiece"} for name in ("gemma3", "gemma3_text", "phi3")}
OTHERS = {
    name: settings for name, settings in OTHERS.items() if not re.match("(mixtral|glm4_moe|deepseek_v3)-stacked", name)
}

ANY, ATTENTION_ONLY = "", "granitemoehybrid attention"
DELIBERATE = [
    (r"only ours: (tensorroll\..*|general.quantized_by)", ANY, "for `verify` and `restore`"),
    (r".*: general.(name|basename|version|size_label)", ANY, "the converter guesses them from the folder's name"),
    ("differs: general.file_type", "gpt_oss-mxfp4", "ours names the format that was encoded, not the one copied"),
    (
        "differs: general.architecture",
        "mistral3-older",
        "its text model is a mistral, which any llama.cpp runs as llama",
    ),
    (r"only ours: (attention.(key|value)_length|rope.dimension_count|vocab_size)", ANY, "llama.cpp's defaults, stated"),
    ("only ours: attention.sliding_window_pattern", "gemma3", "without it llama.cpp assumes 6"),
    ("only ours: final_logit_softcapping", "gemma4_text mixture", "without it llama.cpp assumes 30"),
    ("only ours: expert_gating_func", "deepseek_v3", "without it llama.cpp assumes softmax; transformers has sigmoid"),
    ("only ours: rope.scaling.yarn_truncate", "gpt_oss", "transformers' default, stated"),
    ("only ours: rope.scaling.attn_factor", "llama-yarn|ministral3 steep", "it makes the logits transformers'"),
    ("only theirs: rope.scaling.yarn_attn_factor", "llama-yarn", "llama.cpp reads attn_factor instead"),
    ("only theirs: rope.scaling.yarn_beta_(fast|slow)", "deepseek_v3", "llama.cpp's deepseek2 does not read them"),
    ("only theirs: .*(temperature_scale|log_multiplier)", "ministral3 devstral", "they are 0, which is the default"),
    ("differs: full_attention_interval", "qwen3_5", "ours follows layer_types; the converter assumes 4"),
    ("only theirs: attention.recurrent_layers", "qwen3_5", "the interval says the same, to older builds too"),
    ("only theirs: feed_forward_length", "qwen3_5_moe", "no layer has a dense block"),
    (r"only theirs: ssm\..*|differs: attention.head_count_kv", ATTENTION_ONLY, "no layer is recurrent"),
    (r"only theirs: expert_\w+", "granitemoehybrid (dense|attention$)", "it has no experts"),
    ("differs: feed_forward_length", "granitemoehybrid (dense|attention$)", "the block has shared_intermediate_size"),
    ("differs: rope.scaling.finetuned", "granitemoehybrid dense", "the converter ignores position_embedding_type"),
    (r"differs: blk.\d.attn_(q_b|kv_a_mqa).weight", "deepseek_v3 halves", "the converter ignores rope_interleave"),
    ("differs: tokenizer.ggml.pre", ANY, "it cannot name a generated tokenizer; llama.cpp's token ids judge ours"),
    ("only ours: tokenizer.ggml.add_(bos_token|eos_token|space_prefix)", ANY, "llama.cpp's defaults may be wrong"),
    ("differs: tokenizer.ggml.add_space_prefix", "gemma3", "ours follows tokenizer.model; the converter assumes none"),
    ("only ours: tokenizer.ggml.padding_token_id", "gemma3$", "the converter misses it in text_config"),
    ("only theirs: tokenizer.ggml.unknown_token_id", "glm4_moe", "a byte-level tokenizer has no unknown text"),
    (
        "differs: tokenizer.ggml.scores",
        "mi[sx]tral$",
        "ours keep the order of the merges; the converter's are all equal",
    ),
    ("only ours: tokenizer.ggml.unknown_token_id", "llama-biases|gemma3|phi3", "tokenizer.model states it"),
    ("only ours: tokenizer.ggml.eot_token_id", "qwen", "without it llama.cpp ends a turn at <|endoftext|>"),
    (
        "differs: tokenizer.ggml.eo[tm]_token_id|only ours: tokenizer.ggml.fim_pad_token_id",
        "glm4_moe",
        "ours follow the config's stop tokens and the chat template; the converter goes by fixed spellings",
    ),
    ("only theirs: tokenizer.ggml.scores", "gemma4", "llama.cpp's gemma4 tokenizer goes by the merges"),
    ("differs: tokenizer.ggml.token_type", "mi[sx]tral$|gemma4", "ours marks <unk> as unknown, and theirs as control"),
]
"""Each has a pattern for differences, one for the models that may have them, and the reason."""
FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
"""The converter joins these in a dense qwen35. Ours stay apart, as older builds of llama.cpp need."""


def write(folder, name):
    if name in PLAIN:
        tiny.write_model(folder, name.split("-")[0], **PLAIN[name])
    else:
        families.write(folder, name.split()[0], **OTHERS[name])
    config, path = json.loads((folder / "config.json").read_text()), folder / "tokenizer.json"
    if config["model_type"] == "granitemoehybrid":  # As the Hub spells them.
        kinds = [{"full_attention": "attention"}.get(kind, "mamba") for kind in config["layer_types"]]
        tiny.edit_json(folder / "config.json", layer_types=kinds)
    if path.exists():
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.decoder = tokenizer.decoder or decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        tokenizer.add_special_tokens(["<|endoftext|>"] * name.startswith(("qwen", "glm")))
        tokenizer.add_special_tokens(["[gMASK]", "<|observation|>"] * name.startswith("glm"))
        if tokenizer.model.byte_fallback:  # The converter pads no such vocabulary.
            tokenizer.add_tokens([f"<spare{n}>" for n in range(tiny.VOCABULARY - tokenizer.get_vocab_size())])
            named = {"unk_token": "<unk>", "extra_special_tokens": ["<|turn>"] * name.startswith("gemma4")}
            tiny.edit_json(folder / "tokenizer_config.json", **named)
        tokenizer.save(str(path))
    if name.startswith("glm"):
        stops = [tokenizer.token_to_id(text) for text in ("<|end|>", "<|user|>", "<|observation|>")]
        for file in "config.json", "generation_config.json":
            tiny.edit_json(folder / file, eos_token_id=stops)
    kind = "PreTrainedTokenizerFast" if path.exists() else "LlamaTokenizer"
    tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)
    return folder


def contents(path):
    """Keys, without the architecture, and tensors: each with its type and its values."""
    reader = gguf.GGUFReader(path)
    prefix = f"{reader.fields['general.architecture'].contents()}."
    fields = {key.removeprefix(prefix): field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: (field.types, np.array(field.contents())) for key, field in fields.items()}
    values |= {tensor.name: (tensor.tensor_type, tensor.data) for tensor in reader.tensors}
    if "tokenizer.ggml.scores" in values:  # Those of the padding are never read.
        values["tokenizer.ggml.scores"][1][values["tokenizer.ggml.token_type"][1] == gguf.TokenType.UNUSED] = 0
    return values


def differences(ours, theirs):
    for name in theirs:
        if joined := next((fused for fused in FUSED if f".{fused}." in name), None):
            kinds, parts = zip(*(ours.pop(name.replace(joined, part)) for part in FUSED[joined]), strict=True)
            ours[name] = kinds[0], np.concatenate(parts)
    for name in ours.keys() | theirs.keys():
        if name not in ours or name not in theirs:
            yield f"only {'ours' if name in ours else 'theirs'}: {name}"
        elif not alike(name, *ours[name], *theirs[name]):
            yield f"differs: {name}"


def alike(name, kind, values, other_kind, others):
    if kind != other_kind or values.shape != others.shape:
        return False
    if name.endswith(("ssm_a", "rope_freqs.weight", "attn_factor")):  # The last bit goes by how it is computed.
        return np.allclose(values, others, rtol=3e-7, atol=0)
    return np.array_equal(values, others)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    source, root = converter(), tmp_path_factory.mktemp("converted")
    by_name = {name: write(root / name, name) for name in PLAIN | OTHERS}
    command = [sys.executable, Path(tiny.__file__).with_name("convert.py"), source, *by_name.values()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return by_name


@pytest.fixture(scope="module")
def compared(folders):
    for folder in folders.values():
        tensorroll.quantize(folder, folder / "ours.gguf", tensorroll.Budget(type="F32"))
    return {
        name: set(differences(contents(folder / "ours.gguf"), contents(folder / "converted.gguf")))
        for name, folder in folders.items()
    }


def explains(entry, name, difference):
    return re.fullmatch(entry[0], difference) and re.match(entry[1], name)


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_each_difference_is_deliberate(name, compared):
    assert {
        difference
        for difference in compared[name]
        if not any(explains(entry, name, difference) for entry in DELIBERATE)
    } == set()


def test_each_family_is_compared_and_each_reason_is_needed(folders, compared):
    covered = {family_of(open_model(folder).checkpoint) for folder in folders.values()}
    assert covered == set(FAMILIES.values())
    differences = [(name, difference) for name, listed in compared.items() for difference in listed]
    assert [entry for entry in DELIBERATE if not any(explains(entry, *pair) for pair in differences)] == []
