"""vLLM's own models and loaders are the judge of the names in a compressed-tensors folder."""

import json
import os
import re
import subprocess
import sys

import families
import outside
import pytest
import tiny
import torch
from typer.testing import CliRunner

from tensorroll_cli.commands.app import app

UNTIED = {"tie_word_embeddings": False}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
PLAIN = {"llama": {}, "qwen2": {"tokenizer": "qwen2", "tie_word_embeddings": True}}
LEFT_OUT = ("gpt_oss", "glm4_moe", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "mistral3-older")
"""The first is refused, and the others come below, or are like one that does."""
MODELS = {
    **PLAIN,
    **{kind: UNTIED for kind in (*families.FAMILIES, *families.WRAPPERS) if kind not in LEFT_OUT},
    "gemma3": {},
    "gemma4 keys as values": KEYS_AS_VALUES,
    "gemma4_text keys as values": KEYS_AS_VALUES,
    "gemma4 experts": GEMMA_EXPERTS,
    "gemma4 spare": {},
    "granitemoehybrid dense": {"num_local_experts": 0},
    "llama stranger": {},
    "llama compiled": {},
    "qwen3_5 nested": {},
    "qwen3_5-drafting": UNTIED,
    "qwen3_5_moe-stacked draft": UNTIED,
    "glm4_moe-drafting": {},
    "deepseek_v3-drafting": {},
}
FLOAT_EXPERTS = ("granitemoe", "granitemoehybrid", "gemma4 experts")


def add_spare(tensors):
    for name in [name for name in tensors if re.search(r"language_model.layers.[01].self_attn.[kv]_", name)]:
        tensors[re.sub(r"\d", lambda number: str(int(number[0]) + 2), name)] = tensors[name].clone()


def renaming(pattern, text):
    return lambda tensors: tensors.update({re.sub(pattern, text, name): tensors.pop(name) for name in list(tensors)})


EDITS = {
    "spare": add_spare,
    "stranger": lambda tensors: tensors.update({"v_head.summary.weight": torch.ones(1, 64)}),
    "compiled": renaming("^", "_orig_mod."),
    "nested": families.nest_names,
    "draft": families.add_draft,
}


def write_folder(root, name):
    kind, *words = name.split()
    source = (tiny.write_model if kind in PLAIN else families.write)(root / "source", kind, **MODELS[name])
    if words and words[0] in EDITS:
        tiny.edit_weights(source, EDITS[words[0]])
    if "draft" in name:
        config = json.loads((source / "config.json").read_text())
        config.get("text_config", config)["mtp_num_hidden_layers" if "qwen" in name else "num_nextn_predict_layers"] = 1
        (source / "config.json").write_text(json.dumps(config))
    asked = ["--target", "compressed-tensors", "--type", "INT4", "--set", "o_proj=INT8"]
    asked += ["--set", "experts|moe=F32"] if name in FLOAT_EXPERTS else []
    result = CliRunner().invoke(app, ["quantize", str(source), *asked, "-o", str(root / "out")])
    assert result.exit_code == 0, result.output
    return root / "out"


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """One process loads them all, as it takes seconds to start."""
    source, root = outside.vllm_source(), tmp_path_factory.mktemp("vllm")
    folders = {name: write_folder(root / name.replace(" ", "-"), name) for name in MODELS}
    settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CACHE_ROOT": str(root), "VLLM_NO_USAGE_STATS": "1"}
    job = [
        sys.executable,
        "-P",
        outside.ROOT / "tests/support/vllm_loading.py",
        root / "answer.json",
        *folders.values(),
    ]
    done = subprocess.run(job, env=os.environ | settings | {"PYTHONPATH": str(source)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answer = json.loads((root / "answer.json").read_text())
    return {name: answer[str(folder)] for name, folder in folders.items()}


@pytest.mark.parametrize("name", MODELS)
def test_vllm_builds_the_model_and_fills_every_parameter(errors, name):
    assert errors[name] is None, errors[name]
