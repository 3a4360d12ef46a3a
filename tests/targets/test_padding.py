"""Feed-forward layers widened with zero units, so that odd widths get the formats with blocks of 256."""

import json

import families
import numpy as np
import pytest
import tiny
import torch
from models.test_newer_families import GEMMA_MIXTURE
from numpy.testing import assert_allclose, assert_array_equal
from outside import formats, llama_logits, metadata, weights

import tensorroll_cli as tensorroll
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.hessian import factorize, with_idle_columns
from tensorroll_cli.formats.low_rank import LowRank
from tensorroll_cli.sources import scan

ODD = {"intermediate_size": 96}
MODELS = {
    "granite": (ODD | {"mlp_bias": True}, "intermediate_size"),
    "phi3": (ODD, "intermediate_size"),
    "gpt2": ({"n_inner": 96}, "n_inner"),
    "mixtral": ({}, "intermediate_size"),
    "qwen3_moe-stacked": ({}, "moe_intermediate_size"),
    "granitemoehybrid": ({}, "intermediate_size shared_intermediate_size"),
    "qwen3_5_moe_text": ({}, "moe_intermediate_size shared_expert_intermediate_size"),
    "deepseek_v3": (ODD, "intermediate_size moe_intermediate_size"),
    "glm4_moe": ({}, "moe_intermediate_size"),
    "gemma4_text": (ODD, "intermediate_size"),
    "gemma4_text mixture": (GEMMA_MIXTURE, "moe_intermediate_size"),
    "gpt_oss": ({}, "intermediate_size"),
}


@pytest.fixture
def odd(tmp_path):
    return tiny.write_model(tmp_path / "odd", hidden_size=256, intermediate_size=704)


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_model_computes_the_same_and_is_restored_as_it_was(name, cli, tmp_path):
    settings, keys = MODELS[name]
    write = tiny.write_model if name == "gpt2" else families.write
    folder = write(tmp_path / "model", name.split()[0], **settings)
    path = tmp_path / "plan.json"
    cli("plan", folder, "--type", "F32", "-o", path)
    plain = tmp_path / "plain.gguf"
    cli("run", path, "-o", plain)
    tiny.edit_json(path, target_options={"padded": dict.fromkeys(keys.split(), 256)})
    wide = tmp_path / "wide.gguf"
    said = cli("run", path, "-o", wide).stderr
    assert "can run" not in said and wide.stat().st_size > plain.stat().st_size
    assert_allclose(llama_logits(wide, tiny.PROBES[0]), llama_logits(plain, tiny.PROBES[0]), atol=2e-5)
    torch.testing.assert_close(families.restored(cli, wide), families.restored(cli, plain), rtol=0, atol=0)


def test_a_size_is_padded_where_that_pays_and_the_plan_says_so(odd, cli, tmp_path, out):
    path = tmp_path / "plan.json"
    cli("plan", odd, "--bits", 2.6, "-o", path)
    plan = json.loads(path.read_text())
    assert plan["target_options"]["padded"] == {"intermediate_size": 768}
    assert "from 704 to 768" in plan["padding"] and "LoRA" in plan["padding"] and "LoRA" in cli("inspect", path).stdout
    (made,) = cli.json("run", path, "-o", out)["artifacts"]
    assert (made["bytes"], made["weights"]) == (plan["bytes"], plan["weights"]) and 2.57 < made[
        "bits_per_weight"
    ] <= 2.6
    assert metadata(out)["llama.feed_forward_length"] == 768
    assert FORMATS[formats(out)["blk.0.ffn_down.weight"]].block_size == 256
    assert not weights(out)["blk.1.ffn_up.weight"][704:].any()
    assert {name: values.shape for name, values in families.restored(cli, out).items()} == {
        name: values.shape for name, values in families.source(odd).items()
    }


@pytest.mark.parametrize(
    ("arguments", "width"),
    [
        ("--bits 2.6 --pad off", 704),
        ("--bits 9", 704),
        ("--type Q3_K", 704),
        ("--type Q3_K --pad auto", 768),
        ("--type Q8_0 --pad auto", 704),
        ("--bits 9 --set down_proj=Q6_K", 768),
    ],
)
def test_when_it_is_padded(odd, cli, out, arguments, width):
    said = cli("quantize", odd, *arguments.split(), "-o", out).stderr
    assert metadata(out)["llama.feed_forward_length"] == width and ("LoRA" in said) == (width == 768)


def test_padding_lowers_the_smallest_size(odd, refused, built):
    assert "smallest possible" in refused(odd, "--bits", 2, "--pad", "off")
    assert built(odd, "--bits", 2)
    with pytest.raises(tensorroll.TensorRollError, match="auto and off"):
        tensorroll.PlanOptions(pad="on")


def test_eval_strips_it_and_statistics_serve_it(odd, cli, tmp_path):
    text = families.write_text(tmp_path)
    cli("calibrate", odd, "--text", text, "-o", "m.stats")
    for name, flags in {"plain": (), "fed": ("--stats", "m.stats")}.items():
        assert (
            "no input"
            not in cli("quantize", odd, "--type", "Q3_K", "--pad", "auto", *flags, "-o", f"{name}.gguf").stderr
        )
    result = cli("eval", "plain.gguf", "fed.gguf", "--against", odd, "--text", text, "--json")
    plain, fed = (artifact["kl"] for artifact in json.loads(result.stdout)["artifacts"])
    assert fed < 0.7 * plain and "differs" not in result.stderr


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_windows_of_rows_change_nothing(kind, tmp_path, built, out, monkeypatch, cli):
    folder = tiny.write_model(tmp_path / "model", kind, intermediate_size=96, pad_token_id=0)
    asked = ("--type", "Q4_K", "--pad", "auto")
    built(folder, *asked)
    whole, restored = weights(out), families.restored(cli, out)
    monkeypatch.setattr(scan, "CHUNK_WEIGHTS", 64 * 64)
    built(folder, *asked)
    for name, values in weights(out).items():
        assert_array_equal(values, whole[name])
    torch.testing.assert_close(families.restored(cli, out), restored, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("padded", "message"), [({"hidden_size": 512}, "cannot be padded"), ({"intermediate_size": 512}, "a larger width")]
)
def test_an_edited_plan_is_checked(odd, cli, tmp_path, out, padded, message):
    path = tmp_path / "plan.json"
    cli("plan", odd, "--type", "Q8_0", "-o", path)
    tiny.edit_json(path, target_options={"padded": padded})
    assert message in cli("run", path, "-o", out, status=2).stderr


def test_packed_experts_are_left_as_they_are(tmp_path, built, out):
    built(families.write(tmp_path / "model", "gpt_oss-mxfp4"), "--type", "Q4_K", "--pad", "auto")
    assert metadata(out)["gpt-oss.expert_feed_forward_length"] == 96


@pytest.mark.parametrize("low_rank", [False, True])
def test_idle_columns_change_no_other_columns_codes(low_rank):
    random, format = np.random.default_rng(0), FORMATS["Q4_0"]
    values, vectors = (random.normal(size=shape).astype(np.float32) for shape in ((5, 416), (416, 8)))
    factor = factorize(LowRank(np.square(vectors).sum(1), vectors) if low_rank else vectors @ vectors.T, 0.1)
    bare = CpuBackend().encode(values, format, factor)
    wide = CpuBackend().encode(np.pad(values, ((0, 0), (0, 352))), format, with_idle_columns(factor, 352))
    assert_array_equal(wide.blocks[:, : bare.blocks.shape[1]], bare.blocks)
    assert_allclose(wide.losses, bare.losses)
