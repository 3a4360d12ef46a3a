"""Mixtures of experts: each expert is measured and encoded on its own, and stored in its layer's stack."""

import json
import re

import families
import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from outside import call, formats, llama_logits, weights

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration.sweep import Sweep
from tensorroll_cli.execution import piece_writer
from tensorroll_cli.statistics import Statistics
from tensorroll_cli.statistics.file import StatisticsFile
from tensorroll_cli.statistics.references import MeasuredRef, StatisticsFiles

IDLE = "model.layers.0.mlp.experts.3"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The first layer's last expert is never chosen: its router reads a value that is the same in every token."""
    folder = families.write(tmp_path_factory.mktemp("mixture") / "model", "qwen3_moe", max_position_embeddings=64)

    def starve(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0.1
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        tensors["model.layers.0.post_attention_layernorm.weight"][0] = 1
        tensors["model.layers.0.mlp.gate.weight"][:, 0] = torch.tensor([0, 0, 0, -200])

    tiny.edit_weights(folder, starve)
    families.write_text(folder)
    return folder


@pytest.fixture
def stats(mixture, cli, tmp_path):
    said = cli("calibrate", mixture, "--text", mixture / "text.txt", "--threads", 1, "-o", "m.stats").stderr
    assert "no token chose model.layers.0.mlp.experts.gate_up_proj#3" in said
    return tmp_path / "m.stats"


def test_an_expert_is_measured_on_the_tokens_routed_to_it(mixture, cli, tmp_path, monkeypatch):
    """With fewer such tokens than columns, its Hessian spans their inputs and nothing else."""
    monkeypatch.setattr("tensorroll_cli.calibration.experts.SharedTokens.show_to_every_expert", lambda self: None)
    text = tiny.CORPUS[0] + tiny.CORPUS[1]
    (tmp_path / "short.txt").write_text(text)
    cli("calibrate", mixture, "--text", "short.txt", "--threads", 1, "-o", "m.stats")
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(mixture), []
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: seen.extend(given))
    with torch.no_grad():
        model(torch.tensor([tiny.token_ids(mixture, text)[:64]]))
    inputs, chosen = seen[0].numpy(), seen[1].numpy()
    for expert in range(3):
        measured = StatisticsFile(tmp_path / "m.stats").read(
            f"model.layers.0.mlp.experts.gate_up_proj#{expert}", (64, 64)
        )
        routed = (chosen == expert).any(1)
        assert 0 < routed.sum() < len(routed)
        unseen = np.linalg.svd(inputs[routed])[2][routed.sum() :]
        assert np.abs(measured.hessian @ unseen.T).max() < 1e-5 * np.abs(measured.hessian).max()
        assert np.linalg.matrix_rank(measured.hessian, rtol=1e-6) > routed.sum() / 2


def test_a_budget_holds_and_an_idle_expert_gets_feedback(mixture, stats, cli, out):
    assert "no token" not in cli("plan", mixture, "--stats", stats, "--bits", 8, "-o", "plan.json").stderr
    plan = json.loads(out.with_name("plan.json").read_text())
    statistics = Statistics(open_model(mixture), StatisticsFiles(**plan["guide_files"]))
    for matrix in ("gate", "up", "down"):
        entry = plan["tensors"][f"{IDLE}.{matrix}_proj.weight"]
        assert statistics.importance(MeasuredRef(**entry["guide"]), entry["shape"]).importance.growth > 0.01
    cli("run", "plan.json", "-o", out)
    assert plan["bytes"] == out.stat().st_size <= plan["budget_bytes"]
    assert formats(out)["blk.0.ffn_gate_inp.weight"] == "F32"
    assert cli.json("verify", out)["tensors_checked"] == len(formats(out))
    assert "4x32x64" in re.sub(r"[ ,\u00d7]+", "x", cli("inspect", out).stdout)


def test_statistics_lower_the_divergence_of_the_experts(mixture, stats, cli):
    only_experts = ("--type", "F32", "--set", "experts=Q4_0")
    cli("quantize", mixture, *only_experts, "-o", "plain.gguf")
    cli("quantize", mixture, *only_experts, "--stats", stats, "--memory", "2GB", "-o", "guided.gguf")
    judged = ("--against", mixture, "--text", mixture / "text.txt", "--threads", 1)
    plain, with_feedback = (
        artifact["kl"] for artifact in cli.json("eval", "plain.gguf", "guided.gguf", *judged)["artifacts"]
    )
    assert 0 < with_feedback < 0.5 * plain


def test_each_expert_gets_its_own_part_of_an_importance_matrix(mixture, cli, built, out):
    built(mixture, "--type", "F32")
    path = out.with_stem("im")
    call("llama-imatrix", "-m", out, "-f", mixture / "text.txt", "-c", 32, "-t", 1, "-o", path)
    said = cli("quantize", mixture, "--type", "Q4_0", "--imatrix", path, "-o", out).stderr
    assert f"{IDLE}.gate_proj.weight" in said and "no token reached it" in said
    before = weights(out)["blk.1.ffn_up_exps.weight"]
    sums = next(
        tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "blk.1.ffn_up_exps.weight.in_sum2"
    )
    sums.data[2, ::4] *= 1000
    built(mixture, "--type", "Q4_0", "--imatrix", path)
    assert (weights(out)["blk.1.ffn_up_exps.weight"] != before).any(axis=(1, 2)).tolist() == [False, False, True, False]


def test_a_split_file_keeps_each_stack_whole(mixture, cli, built, out):
    built(mixture)
    cli("quantize", mixture, "--type", "Q8_0", "--split-size", "40kB", "-o", "split.gguf")
    first, *others = sorted(out.parent.glob("split-*.gguf"))
    assert len(others) > 2 and all(part.stat().st_size <= 40_000 for part in (first, *others))
    assert np.array_equal(llama_logits(first, tiny.PROBES[0]), llama_logits(out, tiny.PROBES[0]))
    cli("verify", first)
    torch.testing.assert_close(families.restored(cli, first), families.restored(cli, out), rtol=0, atol=0)


def test_a_run_resumes_within_a_stack(mixture, cli, built, out, monkeypatch):
    whole, written, write = built(mixture), [], piece_writer.write_at

    def fail_once(*arguments):
        written.append(arguments)
        if len(written) == 14:
            raise OSError(28, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(piece_writer, "write_at", fail_once)
    again = out.with_stem("again")
    command = ("quantize", mixture, "--type", "Q8_0", "--threads", 1, "-o", again)
    cli(*command, status=1)
    cli(*command)
    assert again.read_bytes() == whole
    assert json.loads(again.with_name("again.gguf.run.json").read_text())["resumed_pieces"] >= 13


def test_calibration_resumes(mixture, stats, cli, monkeypatch, tmp_path):
    backward, command = Sweep._backward, ("calibrate", mixture, "--text", mixture / "text.txt", "--threads", 1)
    with monkeypatch.context() as patched:
        patched.setattr("tensorroll_cli.calibration.progress._SECONDS", -1)
        patched.setattr("tensorroll_cli.calibration.progress._SHARE", float("-inf"))

        def interrupted(self, stage):
            if stage == 1:
                raise KeyboardInterrupt
            return backward(self, stage)

        patched.setattr(Sweep, "_backward", interrupted)
        cli(*command, "-o", "again.stats", status=130)
    cli(*command, "-o", "again.stats")
    assert (tmp_path / "again.stats").read_bytes() == stats.read_bytes()


def test_experts_of_one_stack_need_one_format(mixture, cli, tmp_path, out):
    (tmp_path / "plan.json").write_text(json.dumps({f"{IDLE}.up_proj.weight": {"decision": "QUANTIZE"}}))
    said = cli("run", "plan.json", "--model", mixture, "-o", out, status=2).stderr
    assert "blk.0.ffn_up_exps.weight" in said and "expert 3 is Q8_0" in said


def test_stacked_sources_are_calibrated_and_evaluated_in_every_target(tmp_path, cli):
    folder = families.write(tmp_path / "model", "mixtral-stacked", max_position_embeddings=32, num_hidden_layers=1)
    text = ("--text", families.write_text(folder), "--threads", 1)
    cli("calibrate", folder, "--threads", 1, "-o", "m.stats")
    outputs = {"m.gguf": ("gguf", "Q8_0"), "m.safetensors": ("roll", "INT8"), "m": ("compressed-tensors", "INT8")}
    for name, (target, format) in outputs.items():
        cli("quantize", folder, "--stats", "m.stats", "--target", target, "--type", format, "-o", name)
    assert all(
        0 < artifact["kl"] < 2e-3 for artifact in cli.json("eval", *outputs, "--against", folder, *text)["artifacts"]
    )
