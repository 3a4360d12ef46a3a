"""Granite, Qwen3.5, Gemma 4 and the other recent families, laid out as their real checkpoints are."""

import json
import re
import shutil
from functools import cache

import families
import numpy as np
import pytest
import tiny
import torch
from families import MSCALE, YARN
from outside import formats, llama_ids, llama_logits
from safetensors.torch import save_file
from targets.test_llama_cpp import SINGLE_PRECISION

from tensorroll_cli.calibration import calibrate

HALF = {"dtype": torch.bfloat16}
ATTENTION_ONLY = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GEMMA_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": None}
GEMMA_MIXTURE |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
STEEP = {"original_max_position_embeddings": 8, "factor": 32.0, "llama_4_scaling_beta": 0.3}
MODELS = {
    "granite": {"attention_bias": True, "mlp_bias": True},
    "granitemoe": HALF | {"tie_word_embeddings": True},
    "granitemoehybrid": HALF,
    "granitemoehybrid dense": {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    "granitemoehybrid attention": ATTENTION_ONLY | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granitemoehybrid attention experts": ATTENTION_ONLY,
    "qwen3_5_text": {"linear_num_value_heads": 2, "tie_word_embeddings": True},
    "qwen3_5-drafting": HALF,
    "qwen3_5_moe_text": {},
    "qwen3_5_moe-stacked": HALF,
    "qwen3_vl": HALF | {"tie_word_embeddings": True},
    "gemma4": HALF,
    "gemma4_text mixture": GEMMA_MIXTURE,
    "mistral3": HALF,
    "mistral3-older": {},
    "ministral3 steep": {"rope_parameters": MSCALE | STEEP | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    "ministral3 devstral": {
        "rope_parameters": MSCALE | {"mscale_all_dim": 0.0, "beta_fast": 4.0, "llama_4_scaling_beta": 0.0}
    },
    "glm4_moe-drafting": HALF,
    "glm4_moe-stacked": {"use_qk_norm": False, "n_group": 2, "norm_topk_prob": False},
    "deepseek_v3-drafting": HALF,
    "deepseek_v3 halves": {
        "rope_interleave": False,
        "rope_parameters": MSCALE | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "deepseek_v3-stacked": {"q_lora_rank": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "gpt_oss": HALF,
    "gpt_oss untruncated": {"rope_parameters": YARN | {"truncate": False}},
    "gpt_oss-mxfp4": {},
}
LOOSER = {
    # llama.cpp takes GELU from a half-precision table. These measure 3.2e-4 and 4.1e-4.
    "gemma4": 8e-4,
    "gemma4_text mixture": 8e-4,
    "gpt_oss untruncated": 2.5e-3,  # It always rounds the ends of YaRN's ramp: 1.6e-3.
    "gpt_oss-mxfp4": 9e-3,  # It rounds the experts' inputs to 8 bits: 6.0e-3.
}
NOT_TEXT = re.compile(r"vis(ion|ual)|modal|^mtp\.|^model\.layers\.2\.")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Each is made once, and never edited."""
    root = tmp_path_factory.mktemp("families")
    return cache(lambda name: families.write(root / name, name.split()[0], **MODELS[name]))


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_its_ids_and_logits_and_restore_its_tensors(name, written, cli, built, out):
    built(folder := written(name), "--type", "F32")
    ids = tiny.token_ids(folder, text := tiny.PROBES[0])
    assert llama_ids(out, text) == ids
    expected = families.logits(folder, ids)[-1].numpy()
    miss = np.linalg.norm(llama_logits(out, text) - expected) / np.linalg.norm(expected - expected.mean())
    print("MISS", name, miss)
    assert miss < LOOSER.get(name, SINGLE_PRECISION)
    source = families.load(folder).state_dict() if "mxfp4" in name else families.source(folder)
    text_model = {key: one for key, one in source.items() if not NOT_TEXT.search(key) or "gemma4_text" in name}
    back = families.restored(cli, out)
    for key in filter(re.compile("A_log|norm.weight").search, back):  # These went through arithmetic.
        torch.testing.assert_close(back[key], text_model[key], rtol=0, atol=2e-7)
        back[key] = text_model[key]
    torch.testing.assert_close(back, text_model, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name",
    [
        "granite",
        "granitemoe",
        "granitemoehybrid",
        "granitemoehybrid attention",
        "qwen3_5_text",
        "qwen3_5-drafting",
        "qwen3_5_moe_text",
        "qwen3_5_moe-stacked",
        "qwen3_vl",
        "gemma4",
        "gemma4_text mixture",
        "mistral3",
        "glm4_moe-drafting",
        "deepseek_v3-drafting",
        "deepseek_v3-stacked",
    ],
)
def test_transformers_runs_a_compressed_folder_as_its_restored_weights(name, written, tmp_path, cli):
    folder, out = written(name), tmp_path / "out"
    cli(
        "quantize",
        folder,
        "--target",
        "compressed-tensors",
        "--type",
        "INT8",
        "--set",
        r"experts\.\d|v_proj|o_proj=INT4",
        "-o",
        out,
    )
    plain, ids = shutil.copytree(folder, tmp_path / "plain"), torch.tensor([tiny.token_ids(folder, tiny.PROBES[0])])
    save_file(families.restored(cli, out), plain / "model.safetensors", {"format": "pt"})
    model, report = families.load(out, dtype=torch.bfloat16, output_loading_info=True)
    assert not report["missing_keys"] and all(map(NOT_TEXT.search, report["unexpected_keys"]))
    with torch.no_grad():
        assert torch.equal(model(ids).logits, families.load(plain, dtype=torch.bfloat16)(ids).logits)


@pytest.mark.parametrize(
    "name",
    [
        "granite",
        "granitemoe",
        "granitemoehybrid",
        "qwen3_5-drafting",
        "qwen3_5_moe-stacked",
        "qwen3_vl",
        "gemma4",
        "gemma4_text mixture",
        "mistral3",
        "glm4_moe-drafting",
        "deepseek_v3-drafting",
        "gpt_oss",
        "gpt_oss-mxfp4",
    ],
)
def test_statistics_lower_the_divergence_in_each_target(name, written, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "LENGTH", 64)
    folder, text = written(name), ("--text", families.write_text(tmp_path), "--threads", 1)
    cli("calibrate", folder, *text, "-o", "m.stats")
    requests = {"exact.gguf": ("--type", "F32")}
    for suffix, asked in (".gguf", ("--type", "Q4_0")), ("", ("--target", "compressed-tensors", "--type", "INT4")):
        if suffix or "gpt_oss" not in name:
            requests |= {f"plain{suffix}": asked, f"guided{suffix}": (*asked, "--stats", "m.stats")}
    for path, asked in requests.items():
        print([l for l in cli("quantize", folder, *asked, "--threads", 1, "-o", path).stderr.splitlines() if 'dropped' not in l])
    exact, *others = (one["kl"] for one in cli.json("eval", *requests, "--against", folder, *text)["artifacts"])
    print("KL", name, exact, others)
    assert exact < 1e-6
    assert all(0 < guided < 0.9 * plain for plain, guided in zip(others[::2], others[1::2], strict=True))
