"""Gemma 3, Phi-3 and the mixtures of experts, judged by llama.cpp and by transformers."""

import json
import shutil
from copy import deepcopy

import families
import numpy as np
import pytest
import tiny
import torch
import transformers
from outside import weights
from safetensors.torch import save_file
from targets.test_llama_cpp import GELU_TABLE, SINGLE_PRECISION, assert_faithful

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import calibrate, sampling
from tensorroll_cli.calibration.devices import torch_session
from tensorroll_cli.calibration.network import Network

LONG = {"rope_type": "longrope", "long_factor": [1.5, 2.0, 3.0, 5.0], "short_factor": [1.1, 1.3, 1.0, 2.0]}
LONG |= {"partial_rotary_factor": 0.5, "rope_theta": 100.0}
SPLIT_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
MODELS = {
    "gemma3_text": {"rope_parameters": SPLIT_ROPE, "dtype": torch.bfloat16},
    "gemma3": {"num_hidden_layers": 7, "sliding_window_pattern": 6, "dtype": torch.bfloat16},
    "phi3": {"tokenizer": "gpt-4o", "tie_word_embeddings": True},
    # llama.cpp picks the factors by its context, of 256 here, and transformers by the length of the text.
    "phi3 long": {"rope_parameters": LONG, "original_max_position_embeddings": 8},
    "phi3 short": {"rope_parameters": LONG, "original_max_position_embeddings": 256, "max_position_embeddings": 1024},
    "mixtral": {"dtype": torch.float16},
    "mixtral-stacked": {},
    "qwen3_moe": {"dtype": torch.bfloat16},
    "qwen3_moe-stacked": {"dtype": torch.bfloat16},
}


def written(tmp_path, name):
    return families.write(tmp_path / name, name.split()[0], **deepcopy(MODELS[name]))


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_its_ids_and_logits_and_restore_its_tensors(name, tmp_path, cli, built, out):
    folder = written(tmp_path, name)
    built(folder, "--type", "F32")
    assert_faithful(folder, out, GELU_TABLE.get(name, SINGLE_PRECISION))
    text = {
        key: values for key, values in families.source(folder).items() if "vision" not in key and "modal" not in key
    }
    torch.testing.assert_close(families.restored(cli, out), text, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma3", "phi3 long", "mixtral", "qwen3_moe-stacked"])
def test_calibration_runs_the_model_that_transformers_runs(name, tmp_path):
    folder = written(tmp_path, name)
    ids = tiny.token_ids(folder, tiny.PROBES[0])
    with torch_session(1):
        network = Network(open_model(folder), "tested", torch.device("cpu"))
        network.trace()
        tokens = torch.tensor([ids])
        states = torch.empty(1, len(ids), 64)
        network.embed([tokens], [states])
        for held, run in network.stages:
            with network.holding(held):
                states = run(tokens, states)
        logits = network.logits.of(states[0], network.read(network.head))
    torch.testing.assert_close(logits, families.logits(folder, ids), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("gemma3_text", "--bits=11"),
        ("gemma3", "--bits=10"),
        ("phi3", "--bits=10"),
        ("mixtral", "--bits=10"),
        ("mixtral", "--type=FP8"),
        ("mixtral", "--bits=24"),
        ("mixtral", "--type=F16"),
        ("mixtral-stacked", "--type=INT4"),
        ("qwen3_moe", "--type=INT8:channel --set=experts=INT4"),
        ("qwen3_moe-stacked", "--bits=11"),
    ],
)
def test_transformers_runs_a_compressed_folder_as_its_restored_weights(name, budget, tmp_path, cli):
    folder, out = written(tmp_path, name), tmp_path / "out"
    cli("quantize", folder, "--target", "compressed-tensors", *budget.split(), "-o", out)
    plain, ids = shutil.copytree(folder, tmp_path / "plain"), tiny.token_ids(folder, tiny.PROBES[0])
    save_file(families.restored(cli, out), plain / "model.safetensors", {"format": "pt"})
    dtype = MODELS[name].get("dtype", torch.bfloat16)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(out, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        assert torch.equal(model(torch.tensor([ids])).logits, load(plain, dtype=dtype)(torch.tensor([ids])).logits)


def test_what_only_llama_cpp_cannot_run_suits_other_targets(tmp_path, cli):
    folder = families.write(tmp_path / "model", "qwen3_moe", norm_topk_prob=False, num_hidden_layers=1)
    cli("quantize", folder, "--target", "compressed-tensors", "--type", "INT8", "-o", "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["norm_topk_prob"] is False


def test_float_experts_in_a_compressed_folder_get_a_warning(tmp_path, cli):
    asked = ("--target", "compressed-tensors", "--type", "INT8", "--set", "experts=F16")
    assert "the experts stay floats" in cli("quantize", written(tmp_path, "mixtral"), *asked, "-o", "out").stderr


def test_gemmas_norms_are_raised_by_ops_and_its_vision_is_reported(tmp_path, cli, out):
    folder = families.write(tmp_path / "model", "gemma3")
    assert "vision model" in cli("plan", folder, "--type", "Q8_0", "-o", "plan.json").stderr
    plan, stored = json.loads((tmp_path / "plan.json").read_text()), families.source(folder)
    assert plan["dropped"].keys() == {name for name in stored if not name.startswith("language_model")}
    assert plan["tensors"]["language_model.model.layers.0.mlp.up_proj.weight"]["guide"] == {
        "gain": "language_model.model.layers.0.pre_feedforward_layernorm.weight",
        "added": 1,
    }
    cli("build-ir", "plan.json", "-o", "ir.json")
    ops = json.loads((tmp_path / "ir.json").read_text())["ops"]
    adds = [op for op in ops if op["op"] == "ADD"]
    assert len(adds) == 2 * 6 + 1
    adds[-1]["params"]["value"] = 3
    tiny.edit_json(tmp_path / "ir.json", ops=ops)
    cli("run", "ir.json", "-o", out)
    assert np.array_equal(weights(out)["output_norm.weight"], stored["language_model.model.norm.weight"] + 3)


def test_gemma_writes_its_own_text_past_its_window_and_is_evaluated(tmp_path, cli, out, monkeypatch):
    folder = families.write(tmp_path / "model", "gemma3", max_position_embeddings=24)
    drawn, draw = [], sampling.draw
    monkeypatch.setattr(sampling, "draw", lambda rows, points: drawn.append(rows[-1].clone()) or draw(rows, points))
    texts, write = [], sampling.write_text
    monkeypatch.setattr(calibrate, "write_text", lambda *given: texts.append(given[1]) or write(*given))
    cli("quantize", folder, "--type", "Q8_0", "--calibrate", "--threads", 1, "-o", out)
    expected = families.logits(folder, texts[0][-1, :-1].tolist()).softmax(-1)
    torch.testing.assert_close(torch.stack(drawn), expected, rtol=1e-3, atol=1e-6)
    assert 0 < cli.json("eval", out, "--against", folder, "--threads", 1)["artifacts"][0]["kl"] < 5e-3


@pytest.mark.parametrize(
    ("name", "older"),
    [
        (
            "gemma3_text",
            {"rope_scaling": {"rope_type": "linear", "factor": 8}, "rope_theta": 500, "rope_local_base_freq": 50}
            | {"sliding_window_pattern": 2},
        ),
        (
            "phi3 long",
            {"rope_scaling": {"type": "su", "long_factor": LONG["long_factor"], "short_factor": LONG["short_factor"]}}
            | {"rope_theta": 100, "partial_rotary_factor": 0.5},
        ),
        ("mixtral", {}),
    ],
)
def test_older_spellings_give_the_same_file(name, older, tmp_path, built):
    folder = written(tmp_path, name)
    first = built(folder)
    tiny.edit_json(folder / "config.json", remove=["rope_parameters", "layer_types"], **older)
    assert built(folder) == first


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar to be 32"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "even intervals"),
        ("gemma3_text", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("phi3", {"rope_parameters": LONG | {"long_factor": [1]}}, "of 4 numbers each"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob must be true"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "experts in every layer"),
        ("mixtral", {"num_local_experts": 10**9}, "more than there are tensors"),
        ("mixtral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(name, change, said, tmp_path, refused):
    folder = written(tmp_path, name)
    tiny.edit_json(folder / "config.json", **change)
    assert said in refused(folder)
