import json
import re
import shutil
import struct
import sys

import doctored
import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from outside import call

import tensorroll_cli as tensorroll
from tensorroll_cli.calibration import calibrate, sampling

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module", autouse=True)
def fewer_tokens():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate, "LENGTH", 64)
        yield


@pytest.fixture(scope="module")
def stats(original, fewer_tokens):
    tensorroll.calibrate(original, original.parent / "m.stats")
    return original.parent / "m.stats"


@pytest.fixture(scope="module")
def text(original):
    words = np.random.default_rng(0).choice(" ".join(tiny.CORPUS).split(), 3000)
    (original.parent / "text.txt").write_text(" ".join(words))
    return original.parent / "text.txt"


def test_draws_follow_the_probabilities():
    drawn = sampling.draw(torch.tensor([[0.1, 0.0, 0.9]]).repeat(4000, 1), torch.linspace(0, 1, 4000))
    assert_allclose(drawn.bincount() / 4000, [0.1, 0, 0.9], atol=0.02)


def test_statistics_lower_the_divergence_on_every_road(cli, original, stats, built, out, tmp_path):
    calibrated = built(original, "--bits", 5, "--stats", stats, "--threads", 3)
    assert built(original, "--bits", 5, "--calibrate") == calibrated
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.gguf", "out.gguf.run.json"]
    (summary,) = cli.json("plan", original, "--bits", 5, "--stats", stats, "-o", "plan.json")["plans"]
    cli("run", "plan.json", "-o", out, "--threads", 1)
    assert out.read_bytes() == calibrated

    cli("quantize", original, "--bits", 5, "-o", "plain.gguf")
    cli("quantize", original, "--type", "F32", "-o", "exact.gguf")
    ours, plain, exact = cli.json("eval", out, "plain.gguf", "exact.gguf", "--against", original)["artifacts"]
    assert ours["kl"] < 0.8 * plain["kl"] and 0.25 < summary["estimated_kl"] / ours["kl"] < 4
    assert exact["kl"] < 1e-6 and exact["top_token_agreement"] == 1
    gate = cli("eval", out, "plain.gguf", "--against", original, "--max-kl", ours["kl"] * 1.01, status=1)
    assert "plain.gguf" in gate.stderr and "out.gguf" not in gate.stderr and "mean KL" in gate.stdout
    assert cli.json("inspect", stats)["tokens"] == 64 * 64


@pytest.mark.parametrize("settings", [{"model_type": "gpt2"}, {"tokenizer": "sentencepiece", "intermediate_size": 172}])
def test_other_architectures_with_a_text(cli, settings, text, tmp_path, out):
    folder = tiny.write_model(tmp_path / "model", **settings)
    cli("quantize", folder, "--type", "Q4_0", "--text", text, "-o", out)
    cli("quantize", folder, "--type", "Q4_0", "-o", "plain.gguf")
    ours, plain = cli.json("eval", out, "plain.gguf", "--against", folder, "--text", text)["artifacts"]
    assert ours["kl"] < 0.9 * plain["kl"]


@pytest.mark.parametrize("settings", [{"model_type": "gpt2"}, {"intermediate_size": 172}])
def test_statistics_lower_a_containers_divergence(cli, settings, text, tmp_path):
    folder = tiny.write_model(tmp_path / "model", **settings)
    cli("calibrate", folder, "--text", text, "-o", "m.stats")
    for name, guide in (("plain", ()), ("guided", ("--stats", "m.stats"))):
        assert (
            cli.json("quantize", folder, "--bits", 6, *guide, "-o", f"{name}.safetensors")["artifacts"][0][
                "bits_per_weight"
            ]
            <= 6
        )
    plain, with_feedback = cli.json(
        "eval", "plain.safetensors", "guided.safetensors", "--against", folder, "--text", text
    )["artifacts"]
    assert 0 < with_feedback["kl"] < 0.8 * plain["kl"]


def test_a_text_as_windows_saves_it_and_texts_that_will_not_do(cli, original, text, tmp_path):
    lines = text.read_text().replace(" the ", "\n")[:1500]
    for name, encoding, newline in (("a", "utf-8", "\n"), ("b", "utf-8-sig", "\r\n")):
        (tmp_path / "t.txt").write_text(lines, encoding, newline=newline)
        assert "damping rises" in cli("calibrate", original, "--text", "t.txt", "-o", name).stderr
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert "is the input" in cli("calibrate", original, "--text", "t.txt", "-o", "t.txt", status=2).stderr
    for content, message in ((lines.encode("utf-16"), "UTF-8"), (b"", "only 0 tokens")):
        (tmp_path / "t.txt").write_bytes(content)
        assert message in cli("calibrate", original, "--text", "t.txt", "-o", "c", status=2).stderr


def test_statistics_are_bound_to_their_checkpoint_and_their_plan(cli, model, stats, refused, tmp_path):
    own = shutil.copy(stats, tmp_path / "own.stats")
    cli("plan", model, "--bits", 5, "--stats", own, "-o", "plan.json")
    own.write_bytes(stats.read_bytes()[:-4] + b"oops")
    assert "damaged" in cli("run", "plan.json", "-o", "x.gguf", status=2).stderr
    own.write_bytes(stats.read_bytes().replace(b"written by", b"dreamed by"))
    assert "has changed" in cli("run", "plan.json", "-o", "x.gguf", status=2).stderr
    assert "not a statistics file" in refused(model, "--bits", 5, "--stats", model / "model.safetensors")
    tiny.edit_weights(model, lambda tensors: tensors[DOWN][0, 0].add_(1))
    assert f"whose {DOWN} is not this checkpoint's" in refused(model, "--bits", 5, "--stats", stats)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda hessian: hessian * 0, "no token reached it"),
        (lambda hessian: hessian * np.outer(*[np.arange(512) >= 40] * 2), "40 of its columns saw no input"),
        (lambda hessian: 3 - 2 * np.eye(512), "singular"),
        (lambda hessian: hessian + np.inf, "overflowed"),
    ],
)
def test_thin_calibration_is_reported_and_survived(cli, original, stats, out, tmp_path, change, message):
    doctored.rewrite(stats, tmp_path / "thin.stats", change, DOWN)
    assert message in cli("plan", original, "--bits", 6, "--stats", "thin.stats", "-o", "plan.json").stderr
    entry = json.loads((tmp_path / "plan.json").read_text())["tensors"][DOWN]
    assert message in entry["note"] and entry["loss"] > 0
    cli("run", "plan.json", "-o", out)
    assert cli.json("eval", out, "--against", original)["artifacts"][0]["kl"] < 1


def test_both_imatrix_layouts(cli, model, text, built, refused, tmp_path):
    tiny.edit_weights(model, lambda tensors: tensors[DOWN.replace("down", "up")][::16].mul_(8))
    cli("quantize", model, "--type", "F32", "-o", "full.gguf")
    cli("quantize", model, "--type", "Q4_K", "-o", "plain.gguf")
    for layout in ("gguf", "dat"):
        given = ("-m", "full.gguf", "-f", text, "-c", 128, "--chunks", 8, "--output-format", layout)
        call("llama-imatrix", *given, "-o", f"imatrix.{layout}")
        cli("quantize", model, "--type", "Q4_K", "--imatrix", f"imatrix.{layout}", "-o", f"{layout}.gguf")
    files = ("gguf.gguf", "dat.gguf", "plain.gguf")
    new, old, plain = cli.json("eval", *files, "--against", model, "--text", text)["artifacts"]
    assert new["kl"] == pytest.approx(old["kl"], rel=0.02) and new["kl"] < 0.98 * plain["kl"]

    name = b"blk.0.attn_q.weight"
    (tmp_path / "other.dat").write_bytes(struct.pack(f"<II{len(name)}sII3f", 1, len(name), name, 1, 3, 1, 1, 1))
    assert "3 values for blk.0.attn_q.weight, not 256" in refused(model, "--bits", 5, "--imatrix", "other.dat")
    for wrong in (text, "full.gguf"):
        assert "not a whole importance matrix" in refused(model, "--bits", 5, "--imatrix", wrong)


def test_eval_agrees_with_llama_perplexity_on_llama_cpps_own_file(cli, original, text):
    cli("quantize", original, "--type", "F32", "-o", "full.gguf")
    call("llama-quantize", "full.gguf", "theirs.gguf", "IQ3_S")
    chunks = ("-c", 256, "--chunks", 16, "--kl-divergence-base", "base.logits")
    call("llama-perplexity", "-m", "full.gguf", "-f", text, *chunks)
    report = call("llama-perplexity", "-m", "theirs.gguf", *chunks, "--kl-divergence")
    (score,) = cli.json("eval", "theirs.gguf", "--against", original, "--text", text)["artifacts"]
    assert score["kl"] == pytest.approx(float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1]), rel=0.03)
    assert score["perplexity"] == pytest.approx(float(re.search(r"Mean PPL\(Q\)\s+:\s+(\S+)", report)[1]), rel=0.03)


def test_eval_refuses_another_models_file(cli, original, built, out, tmp_path):
    built(tiny.write_model(tmp_path / "other"))
    assert "token_embd.weight has the shape" in cli("eval", out, "--against", original, status=2).stderr
    out.write_bytes(built(original)[:-99])
    assert "cut short" in cli("eval", out, "--against", original, status=2).stderr


def test_a_missing_extra(cli, original, stats, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    quantize = ("quantize", original, "--bits", 5, "-o", out)
    for command in (
        ("calibrate", original, "-o", "s"),
        ("eval", out, "--against", original),
        (*quantize, "--calibrate"),
    ):
        assert "pip install '.[calibrate]'" in cli(*command, status=3).stderr
    cli(*quantize, "--stats", stats)


@pytest.mark.parametrize("output", ["m.gguf", "m.safetensors"])
@pytest.mark.parametrize("changed", ["model.norm.weight", "layer_norm_rms_epsilon"])
def test_statistics_are_bound_to_norms_and_settings_too(cli, model, stats, changed, output):
    if changed == "model.norm.weight":
        tiny.edit_weights(model, lambda tensors: tensors[changed].mul_(2))
    else:
        tiny.edit_json(model / "config.json", rms_norm_eps=0.5)
    assert changed in cli("quantize", model, "--stats", stats, "--bits", 6, "-o", output, status=2).stderr


def test_eval_warns_of_settings_that_llama_cpp_would_obey(cli, model, original, text, out):
    tiny.edit_json(model / "config.json", rms_norm_eps=0.5)
    cli("quantize", model, "--type", "Q8_0", "-o", out)
    assert "layer_norm_rms_epsilon" in cli("eval", out, "--against", original, "--text", text).stderr
    assert "differs" not in cli("eval", out, "--against", model, "--text", text).stderr
