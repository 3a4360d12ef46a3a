"""One generated layer in the shape of each large model: calibrated and encoded under a cap. Its weights are random."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers
from peer import TENSORROLL, standard_library_code, timed
from sample import SIDE_FILES, fetched

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.sources.safetensors.file import read_tensors

HEADS = {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 8}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES = {
    "8B": ("llama", HEADS | {"hidden_size": 4096, "intermediate_size": 14336}),
    "30B-A3B": ("qwen3_moe", HEADS | EXPERTS | {"hidden_size": 2048, "num_key_value_heads": 4}),
    "70B": ("llama", HEADS | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
parser.add_argument("--memory", default="8GB")
parser.add_argument("--beside", type=Path, help="another release's tensorroll, to time on the 8B layer's widest matrix")
arguments = parser.parse_args()


def write_layer(folder: Path, shape: str) -> Path:
    """With a tied embedding of 49,152 tokens."""
    kind, settings = SHAPES[shape]
    ends = {"vocab_size": 49152, "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **settings, **ends)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in SIDE_FILES[1:]:
        (folder / name).write_bytes((fetched() / name).read_bytes())
    return folder


def widest_seconds(program: Path, model: Path, text: Path) -> float:
    """Of the op that reads its statistics, factors them and encodes it, on one thread."""
    stats, plan, out = (model.with_name(name) for name in ("wide.stats", "plan.json", "wide.gguf"))
    timed(program, "calibrate", model, "--text", text, "-o", stats)
    timed(program, "plan", model, "--type", "BF16", "--set", "down_proj=Q4_K", "--stats", stats, "-o", plan)
    timed(program, "run", plan, "--threads", 1, "-o", out)
    ops = json.loads(Path(f"{out}.run.json").read_text())["ops"]
    return max(op["ms"] for op in ops if op["op"] == "QUANTIZE") / 1000


transformers.logging.disable_progress_bar()
print("| Layer | Its MB | Its statistics | `calibrate`: s | Peak MB | `quantize`: s | Peak MB |\n" + "|---" * 7 + "|")
for shape in arguments.shapes:
    with tempfile.TemporaryDirectory() as name:
        model, stats = write_layer(Path(name, "model"), shape), Path(name, "m.stats")
        text, capped = standard_library_code(Path(name, "code.txt")), ("--memory", arguments.memory)
        text.write_text(text.read_text() * 2)
        costs = (
            timed(TENSORROLL, "calibrate", model, "--text", text, "-o", stats, *capped),
            timed(TENSORROLL, "quantize", model, "--bits", 4.5, "--stats", stats, "-o", Path(name, "m.gguf"), *capped),
        )
        weights, kept = (
            sum(one.bytes for one in tensors if "layers." in one.name)
            for tensors in (open_model(model).tensors.values(), read_tensors(stats))
        )
        cells = " | ".join(f"{cost.seconds:.0f} | {cost.peak_bytes / 1e6:,.0f}" for cost in costs)
        print(f"| {shape} | {weights / 1e6:,.0f} | {kept / weights:.1%} | {cells} |", flush=True)

if arguments.beside:
    with tempfile.TemporaryDirectory() as name:
        model, text = write_layer(Path(name, "model"), "8B"), standard_library_code(Path(name, "code.txt"))
        text.write_text(text.read_text()[:2500])  # The time to encode does not depend on the text.
        ours, theirs = (widest_seconds(program, model, text) for program in (TENSORROLL, arguments.beside))
        print(f"\n4096 x 14336 in Q4_K: {ours:.1f} s, beside {theirs:.1f} s; {theirs / ours:.1f} times as fast")
