"""What --preset and --fit work out, against llama.cpp's own figures. Generated shapes are sparse files of zeros."""

import argparse
import json
import math
import re
import struct
import tempfile
from pathlib import Path

import torch
import transformers
from peer import program, timed
from sample import SIDE_FILES, fetched

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.formats import F32, FORMATS
from tensorroll_cli.formats.presets import PRESETS
from tensorroll_cli.targets.gguf import GgufTarget
from tensorroll_cli.targets.layout import Stored
from tensorroll_cli.targets.target import TargetOptions

KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
MAMBA = {"mamba_n_heads": 48, "mamba_d_state": 128, "position_embedding_type": "nope", "num_local_experts": 0}
MAMBA |= {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "shared_intermediate_size": 4096}
LATENT = {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "q_lora_rank": None}
LATENT |= {"first_k_dense_replace": 1, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
SHAPES = {
    "Llama 8B": ("llama", (128256, 4096, 14336, 32, 32, 8), UNTIED),
    "Llama 70B": ("llama", (128256, 8192, 28672, 80, 64, 8), UNTIED),
    "Mixtral 8x7B": ("mixtral", (49152, 4096, 14336, 32, 32, 8), UNTIED),
    "Phi-3 mini": ("phi3", (49152, 3072, 8192, 32, 32, 32), UNTIED | {"sliding_window": 2047, "pad_token_id": 0}),
    "Qwen3 30B-A3B": ("qwen3_moe", (151936, 2048, 6144, 48, 32, 4), UNTIED | {"head_dim": 128, "norm_topk_prob": True}),
    "Gemma 3 1B, sliding": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1), TIED | {"sliding_window": 512}),
    "Gemma 4 E2B, sliding": ("gemma4_text", (262144, 1536, 6144, 30, 8, 1), TIED | {"num_kv_shared_layers": 12}),
    "gpt-oss 20B, sliding": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8), UNTIED | {"num_local_experts": 32}),
    "Granite 4 H 1B, hybrid": ("granitemoehybrid", (100352, 1536, 4096, 40, 12, 4), TIED | MAMBA),
    "Qwen3.5 9B, hybrid": ("qwen3_5_text", (248320, 4096, 12288, 32, 16, 4), UNTIED),
    "Moonlight 16B, latent": ("deepseek_v3", (163840, 2048, 11264, 27, 16, 16), UNTIED | LATENT),
}
MODELS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=[*MODELS, *SHAPES])
parser.add_argument("--contexts", nargs="+", type=int, default=[1024, 8192, 32768, 131072])
parser.add_argument("--presets", nargs="*", default=list(PRESETS))
arguments = parser.parse_args()


def write_hollow(path: Path, header: bytes, size: int) -> Path:
    with path.open("wb") as file:
        file.write(header)
        file.truncate(size)
    return path


def generated(folder: Path, kind: str, sizes: tuple[int, ...], settings: dict[str, object]) -> Path:
    ends = {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 131072}
    config = transformers.AutoConfig.for_model(kind, **dict(zip(KEYS.split(), sizes, strict=True)), **settings, **ends)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    entries, end = {}, 0
    for name, one in model.state_dict().items():
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            entries[name] = {"dtype": "BF16", "shape": one.shape, "data_offsets": [end, end := end + 2 * one.numel()]}
    config.save_pretrained(folder)
    header = json.dumps(entries).encode()
    write_hollow(folder / "model.safetensors", struct.pack("<Q", len(header)) + header, 8 + len(header) + end)
    for name in SIDE_FILES[1:]:
        (folder / name).write_bytes((fetched() / name).read_bytes())
    return folder


def hollow_gguf(target: GgufTarget, path: Path, format: str) -> Path:
    stored = [Stored(name, F32, (len(values),)) for name, values in target.constants.items()]
    for one in target.parameters:
        own = FORMATS[format] if one.role.matrix else F32
        stored.append(Stored(one.standard_name, own, one.shape, slices=target.place(one).slices))
    layout = target.layout(stored)
    return write_hollow(path, layout.header, layout.bytes)


def preset_errors(target: GgufTarget, path: Path) -> list[float]:
    """A dry run reads no importance matrix. Without one, these presets differ from what is published."""
    header, errors = target.fixed_bytes(target.parameters, None), []
    (imatrix := path.with_name("imatrix.dat")).write_bytes(struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1))
    for preset in arguments.presets:
        said = timed(program("llama-quantize"), "--dry-run", "--imatrix", imatrix, path, preset).output
        theirs = header + float(re.findall(r"quant size += +(\S+) MiB", said)[0]) * 2**20
        errors.append(target.preset_bytes(preset) / theirs - 1)
    return errors


def buffers(path: Path, context: int) -> tuple[float, float]:
    """The cache and the compute buffers, as llama.cpp would reserve them."""
    said = timed(program("llama-fit-params"), "-m", path, "-c", context, "--fit-print", "on", "-v").output
    sizes = re.findall(r"(?m)^Host (\d+) (\d+) \d+", said)[0]
    return (int(sizes[1]) + 0.5) * 2**20, float(re.findall(r"compute buffer size = +(\S+) MiB", said)[-1]) * 2**20


print("| Model | Presets: worst error | " + " | ".join(f"Memory at {one:,}" for one in arguments.contexts) + " |")
print("|---" * (2 + len(arguments.contexts)) + "|")
for name in arguments.models:
    with tempfile.TemporaryDirectory() as scratch:
        model = open_model(generated(Path(scratch), *SHAPES[name]) if name in SHAPES else name)
        target = GgufTarget(model, options=TargetOptions(pre_tokenizer="smollm" if name in SHAPES else None))
        path = hollow_gguf(target, Path(scratch, "hollow.gguf"), "BF16")
        cells, weights = (
            [f"{max(preset_errors(target, path), key=abs, default=math.nan):+.2%}"],
            target.preset_bytes("Q2_K"),
        )
        path, data = hollow_gguf(target, path, "Q8_0"), weights - target.fixed_bytes(target.parameters, None)
        for context in arguments.contexts:
            ours, theirs = target.overhead(context), buffers(path, context)
            cells.append(f"{(data + sum(theirs)) / (weights + ours.bytes) - 1:+.1%}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
