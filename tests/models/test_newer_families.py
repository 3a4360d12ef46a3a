"""Granite, Qwen3.5, Gemma 4 and the other recent families, laid out as their real checkpoints are."""

import json
import pickle
import re
import shutil
from dataclasses import replace
from functools import cache

import families
import numpy as np
import pytest
import tiny
import torch
from families import MSCALE, YARN
from outside import formats, llama_ids, llama_logits, weights
from safetensors.torch import save_file
from targets.test_llama_cpp import SINGLE_PRECISION

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import calibrate
from tensorroll_cli.targets import open_artifact

HALF = {"dtype": torch.bfloat16}
ATTENTION_ONLY = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GEMMA_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": None}
GEMMA_MIXTURE |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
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
    "gemma4_unified": HALF,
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
    # llama.cpp takes GELU from a half-precision table. These measure 5.9e-4 and 6.8e-4.
    "gemma4": 1.1e-3,
    "gemma4_unified": 1.1e-3,
    "gemma4_text mixture": 1.1e-3,
    "gpt_oss untruncated": 2.5e-3,  # It always rounds the ends of YaRN's ramp: 1.6e-3.
    "gpt_oss-mxfp4": 9e-3,  # It rounds the experts' inputs to 8 bits: 6.0e-3.
}
NOT_TEXT = re.compile(r"vis(ion|ual)|modal|^mtp\.|^model\.layers\.2\.")


def float_experts(name):
    """A compressed-tensors folder of these families is refused without this."""
    dtype = "BF16" if name.startswith("granite") else "F32"
    return (
        ("--set", f"experts|moe={dtype}") if name in ("granitemoe", "granitemoehybrid", "gemma4_text mixture") else ()
    )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Each is made once, and never edited."""
    root = tmp_path_factory.mktemp("families")
    return cache(lambda name: families.write(root / name, name.split()[0], **MODELS[name]))


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_its_ids_and_logits_and_restore_its_tensors(name, written, cli, built, out):
    folder = written(name)
    built(folder, "--type", "F32")
    text = tiny.PROBES[0]
    ids = tiny.token_ids(folder, text)
    assert llama_ids(out, text) == ids
    expected = families.logits(folder, ids)[-1].numpy()
    miss = np.linalg.norm(llama_logits(out, text) - expected) / np.linalg.norm(expected - expected.mean())
    assert miss < LOOSER.get(name, SINGLE_PRECISION)
    source = families.load(folder).state_dict() if "mxfp4" in name else families.source(folder)
    text_model = {key: values for key, values in source.items() if not NOT_TEXT.search(key) or "gemma4_text" in name}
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
        "gemma4_unified",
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
        *float_experts(name),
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
        "gemma4_unified",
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
        if suffix or not ("gpt_oss" in name or float_experts(name)):
            requests |= {f"plain{suffix}": asked, f"guided{suffix}": (*asked, "--stats", "m.stats")}
    for path, asked in requests.items():
        cli("quantize", folder, *asked, "--set", "embed_tokens|lm_head=F32", "--threads", 1, "-o", path)
    exact, *others = (
        artifact["kl"] for artifact in cli.json("eval", *requests, "--against", folder, *text)["artifacts"]
    )
    assert exact < 1e-6 and not open_artifact(tmp_path / "exact.gguf").differences(
        open_model(folder).language("tested")
    )
    assert all(0 < guided < 0.95 * plain for plain, guided in zip(others[::2], others[1::2], strict=True))


@pytest.fixture
def editable(written, tmp_path):
    return lambda name: shutil.copytree(written(name), tmp_path / "model")


def test_statistics_follow_reordered_columns(written, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "LENGTH", 64)
    folder, text = written("qwen3_5-drafting"), ("--text", families.write_text(tmp_path), "--threads", 1)
    asked = ("--type", "F32", "--set", r"linear_attn\.out_proj=Q4_0")
    cli("quantize", folder, *asked, "-o", "plain.gguf")
    cli("quantize", folder, *asked, *text, "-o", "guided.gguf")
    plain, guided = cli.json("eval", "plain.gguf", "guided.gguf", "--against", folder, *text)["artifacts"]
    assert guided["kl"] < 0.7 * plain["kl"]


@pytest.mark.parametrize(
    ("name", "pattern", "reason"),
    [
        ("qwen3_5-drafting", r"mtp\.", "guesses further tokens"),
        ("deepseek_v3-drafting", r"model\.layers\.2\.", "guesses further tokens"),
        ("qwen3_vl", r"model\.visual\.", "vision model"),
        ("gemma4", r"model\.(vision_tower|embed_vision)\.", "vision model"),
        ("mistral3", r"vision_tower|multi_modal", "vision model"),
    ],
)
def test_the_plan_says_why_each_tensor_is_dropped(name, pattern, reason, written, cli, tmp_path):
    assert "no place" not in cli("plan", written(name), "--type", "Q8_0", "-o", "plan.json").stderr
    dropped = json.loads((tmp_path / "plan.json").read_text())["dropped"]
    expected = set(filter(re.compile(pattern).match, families.source(written(name))))
    assert expected and {key for key, why in dropped.items() if reason in why} == expected


def test_gemma_4_as_the_hub_has_it_gives_the_same_file(editable, built, cli, tmp_path):
    """Its config has the older spelling of the head sizes, and the layers that reuse keys have unused matrices."""
    folder = editable("gemma4")
    first = built(folder)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    tiny.edit_json(
        folder / "config.json", text_config=text | {"global_head_dim": 32, "num_global_key_value_heads": None}
    )
    unused = "model.language_model.layers.3.self_attn.k_proj.weight"
    tiny.edit_weights(folder, lambda tensors: tensors.update({unused: torch.ones(64, 64)}))
    assert built(folder) == first
    cli("plan", folder, "--type", "Q8_0", "-o", "plan.json")
    assert "reuses the keys" in json.loads((tmp_path / "plan.json").read_text())["dropped"][unused]


@pytest.mark.parametrize("name", ["deepseek_v3 halves", "qwen3_5_moe_text"])
def test_an_fp8_source_gives_the_tensors_of_its_products(name, editable, built, out):
    folder, scaled = editable(name), {}

    def round_to_fp8(tensors):
        for key in [key for key, values in tensors.items() if "proj" in key and values.dim() == 2]:
            rows, columns = tensors[key].shape
            scales = torch.rand(-(-rows // 48), -(-columns // 48)) / 100 + 0.01
            factors = scales.repeat_interleave(48, 0).repeat_interleave(48, 1)[:rows, :columns]
            codes = (tensors[key] / factors).to(torch.float8_e4m3fn)
            tensors[key] = codes.float() * factors
            scaled.update({key: codes, f"{key}_scale_inv": scales})

    tiny.edit_weights(folder, round_to_fp8)
    built(folder)
    expected = weights(out)
    tiny.edit_weights(folder, lambda tensors: tensors.update(scaled))
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [48, 48]})
    built(folder)
    np.testing.assert_equal(weights(out), expected)


def test_mxfp4_experts_are_copied_within_a_budget(written, cli, out):
    said = cli("quantize", written("gpt_oss-mxfp4"), "--size", "250kB", "-o", out).stderr
    assert "copied, as they are already quantized" in said and 245_000 < out.stat().st_size <= 250_000
    assert {kind for name, kind in formats(out).items() if name.endswith("_exps.weight")} == {"MXFP4"}
    cli("verify", out)


@pytest.mark.parametrize("name", ["gpt_oss", "gpt_oss-mxfp4"])
def test_views_of_experts_can_be_sent_to_a_cluster_and_read_in_any_run(name, written):
    language = open_model(written(name)).language("tested")
    views = [parameter.source for parameter in language.parameters if parameter.within and parameter.layer]
    for tensor in pickle.loads(pickle.dumps([*views, *language.checkpoint.tensors.values()])):
        raw = tensor.raw()
        data = raw.read(range(1))[0]
        column, run = replace(raw, shape=(raw.bytes, 1)), range(raw.bytes // 3 + 1, raw.bytes - 5)
        assert np.array_equal(column.read(run)[:, 0], data[run.start : run.stop])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensors, name: tensors.pop(f"{name}_scales"), "is a shard missing?"),
        (lambda tensors, name: tensors.update({f"{name}_scales": torch.ones(4, 64, 3)}), "MXFP4 is U8"),
    ],
)
def test_damaged_mxfp4_is_refused(change, said, editable, refused):
    folder = editable("gpt_oss-mxfp4")
    tiny.edit_weights(folder, lambda tensors: change(tensors, "model.layers.1.mlp.experts.down_proj"))
    assert said in refused(folder)


def test_gpt_oss_is_refused_as_compressed_tensors(written, cli):
    asked = ("--target", "compressed-tensors", "--type", "INT8", "-o", "out")
    assert "stacks of experts" in cli("quantize", written("gpt_oss"), *asked, status=2).stderr


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("granitemoehybrid", {"time_step_limit": [0.0, 1.0]}, "does not clamp"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "an entry for each of the 2 layers"),
        ("granitemoehybrid attention experts", {"position_embedding_type": "nope"}, "always rotates"),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "a multiple of linear_num_key_heads"),
        ("qwen3_5_text", {"linear_num_value_heads": 10**9}, "linear attention"),
        ("gemma4_text mixture", {"top_k_experts": 5}, "top_k_experts"),
        ("gemma4_text mixture", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text mixture", {"num_kv_shared_layers": 1}, "a sliding one and a full one"),
        ("glm4_moe-stacked", {"n_group": 3}, "divide the 8 experts"),
        ("glm4_moe-stacked", {"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast must be 32"),
        ("deepseek_v3 halves", {"rope_parameters": YARN}, "mscale and mscale_all_dim"),
        ("deepseek_v3 halves", {"rope_parameters": MSCALE | {"beta_fast": 1}}, "beta_fast to be 32"),
        ("deepseek_v3 halves", {"v_head_dim": 32}, "kv_b_proj.weight: its shape"),
        ("deepseek_v3 halves", {"scoring_func": "softmax"}, "scoring_func"),
        ("gpt_oss", {"swiglu_limit": 9}, "swiglu_limit 7"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "every second layer"),
        ("gpt_oss-mxfp4", {"intermediate_size": 64}, "its shape"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(name, change, said, editable, refused):
    folder = editable(name)
    tiny.edit_json(folder / "config.json", **change)
    assert said in refused(folder)
