"""Loads our compressed-tensors folders in vLLM's CPU back end, and compares its predictions with those of `restore`.

A format that this back end has no kernel for must still pass vLLM's config and its choice of scheme.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from peer import TENSORROLL, TOOLS, local_folder, timed

TEXT = "The river rises in the hills above the town, and flows for ninety miles before it reaches the sea. In spring,"
RUN = {
    "dense, INT4 with an FP8 embedding": ("dense", "--type", "INT4:64", "--set", "embed_tokens=FP8"),
    "mixture, INT4": ("mixture", "--type", "INT4:128"),
}
TRIED = {
    "mixture, MXFP4": ("mixture", "--type", "MXFP4"),
    "mixture, FP8 with INT4 experts": ("mixture", "--type", "FP8", "--set", "experts=INT4:128"),
    "mixture, INT3 experts": ("mixture", "--type", "INT4", "--set", "experts=INT3"),
}
"""Whether these run depends on the processor. If they do, they must be right."""
REFUSED = {
    f"mixture, {name} experts": ("mixture", "--type", "INT4", "--set", f"experts={name}")
    for name in ("FP8", "INT4:channel")
}
"""The planner gives experts neither, as vLLM does not load them."""
SELECTED = ["INT2", "INT3:64", "INT4:channel", "INT5:128", "INT6", "INT7", "INT8", "FP8", "NVFP4", "MXFP4"]
NEAR = 0.25
"""vLLM computes in BF16, so it may be this much of the way from our weights' predictions to the source's."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the dense one")
arguments = parser.parse_args()


def write_mixture(folder: Path, dense: Path) -> Path:
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
    vocabulary = transformers.AutoConfig.from_pretrained(dense).vocab_size
    config = transformers.Qwen3MoeConfig(**sizes, vocab_size=vocabulary, norm_topk_prob=True, initializer_range=0.08)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(dense).save_pretrained(folder)
    return folder


def quantized(name: str, kind: str, *flags: str) -> Path:
    timed(TENSORROLL, "quantize", MODELS[kind], "--target", "compressed-tensors", *flags, "-o", out := WORK / name)
    return out


def asked(*words: object) -> object:
    """The job's answer, or the last line of its error."""
    job = [TOOLS / "vllm/python", Path(__file__).with_name("vllm_job.py"), answer := WORK / "answer.json", *words]
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1"}
    settings["VLLM_CPU_INT4_W4A8"] = "0"  # By default it would round the activations too.
    done = subprocess.run(list(map(str, job)), env=os.environ | settings, capture_output=True, text=True)
    errors = [line for line in (done.stdout + done.stderr).splitlines() if "Error" in line]
    return (errors or ["it failed"])[-1][:240] if done.returncode else json.loads(answer.read_text())


def logprobs(folder: Path) -> torch.Tensor:
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)


def compared(name: str, kind: str, *flags: str) -> bool | None:
    """None if it did not run."""
    out = quantized(kind + "-run", kind, *flags)
    if isinstance(answer := asked(out, "--ids", json.dumps(IDS)), str):
        print(f"| {name} | {answer} | | |", flush=True)
        return None
    (back := WORK / f"{kind}-back").mkdir(exist_ok=True)
    shutil.copyfile(MODELS[kind] / "config.json", back / "config.json")
    timed(TENSORROLL, "restore", out, "-o", back / "model.safetensors")
    # The median, as in BF16 a router now and then sends a token to another expert.
    listed = [(at, int(id), value) for at, own in enumerate(answer["logprobs"]) for id, value in own.items()]
    places, ids, values = map(torch.tensor, zip(*listed, strict=True))
    ours, source = ((logprobs(one)[places, ids] - values).abs().median() for one in (back, MODELS[kind]))
    print(f"| {name} | {ours:.4f} | {source:.4f} | {answer['embedding']:,} |", flush=True)
    return bool(ours < NEAR * source)


with tempfile.TemporaryDirectory() as scratch:
    WORK, MODELS = Path(scratch), {"dense": local_folder(arguments.model)}
    MODELS["mixture"] = write_mixture(WORK / "mixture", MODELS["dense"])
    IDS = transformers.AutoTokenizer.from_pretrained(MODELS["dense"])(TEXT).input_ids
    print(
        "| Folder | Log-probabilities differ from ours by | From the source's by | Embedding, loaded |\n"
        + "|---" * 4
        + "|"
    )
    passed = [compared(name, *request) for name, request in RUN.items()]
    passed += [compared(name, *request) is not False for name, request in TRIED.items()]
    passed += [compared(name, *request) is None for name, request in REFUSED.items()]

    folders = [quantized(name, "mixture", "--type", name) for name in SELECTED]
    if isinstance(schemes := asked(*folders), str):
        sys.exit(schemes)
    print("\n| Format | Scheme of its Linear modules |\n|---|---|")
    for name, own in zip(SELECTED, schemes, strict=True):
        print(f"| {name} | {', '.join(own)} |")
        passed.append(bool(own) and "NoneType" not in own)
sys.exit(not all(passed))
