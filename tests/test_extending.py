"""A source, a family, a format and a target are each one file, in toys/, and one line in a table."""

import json
import shutil

import numpy as np
import pytest
import tiny
from outside import ROOT, formats
from programs import op, write_ir
from safetensors.numpy import load_file
from toys.family import Mixer
from toys.format import DOZEN
from toys.source import NpyCheckpoint
from toys.target import CrateTarget

from tensorroll_cli import sources
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.models.families import FAMILIES
from tensorroll_cli.targets import TARGETS

WIDTH = 96
SHAPES = {"words.weight": (416, WIDTH), "norm.weight": (WIDTH,)}
SHAPES |= {f"stack.{layer}.norm.weight": (WIDTH,) for layer in (0, 1)}
SHAPES |= {f"stack.{layer}.mix.weight": (WIDTH, 2 * WIDTH) for layer in (0, 1)}
RANDOM = np.random.default_rng(5)
WEIGHTS = {name: RANDOM.normal(0, 0.1, shape).astype(np.float32) for name, shape in SHAPES.items()}


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    monkeypatch.setattr(sources, "SOURCES", [*sources.SOURCES, NpyCheckpoint])
    monkeypatch.setitem(FAMILIES, "mixer", Mixer)
    monkeypatch.setitem(FORMATS, DOZEN.name, DOZEN)
    monkeypatch.setitem(TARGETS, CrateTarget.name, CrateTarget)


@pytest.fixture
def mixer(tmp_path):
    folder = tmp_path / "mixer"
    folder.mkdir()
    shutil.copy(ROOT / "tests/fixtures/0.1/model/tokenizer.json", folder)
    config = {"model_type": "mixer", "hidden_size": WIDTH, "num_hidden_layers": 2, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    for name, values in WEIGHTS.items():
        np.save(folder / f"{name}.npy", values)
    return folder


def largest_error(cli, artifact, source):
    carried = cli.json("inspect", artifact).get("files", ()) if str(artifact).endswith(".safetensors") else ()
    assert cli.json("verify", artifact)["tensors_checked"] == len(source) + len(carried)
    cli("restore", artifact, "-o", "back.safetensors")
    back = load_file("back.safetensors")
    assert back.keys() == source.keys()
    return max(np.linalg.norm(back[name] - values) / np.linalg.norm(values) for name, values in source.items())


@pytest.mark.parametrize("output", ["m.crate", "m.safetensors"])
def test_all_four_together_and_the_format_in_a_container(cli, mixer, output):
    (made,) = cli.json("quantize", mixer, "--type", "dozen", "-o", output)["artifacts"]
    assert made["formats"]["DOZEN"]["tensors"] == 3
    assert 0.003 < largest_error(cli, output, WEIGHTS) < 0.005


def test_the_planner_weighs_the_new_format_against_the_others(cli, mixer):
    cli("plan", mixer, "--target", "crate", "--bits", 10, "--formats", "Q8_0,DOZEN", "-o", "plan.json")
    plan = cli.json("inspect", "plan.json")
    assert plan["tensors"]["stack.1.mix.weight"]["guide"] == {"gain": "stack.1.norm.weight"}
    (made,) = cli.json("run", "plan.json", "-o", "m.crate")["artifacts"]
    assert made["formats"].keys() == {"Q8_0", "DOZEN", "F32"} and made["bytes"] <= plan["budget_bytes"]
    assert {tensor["format"] for tensor in cli.json("inspect", "m.crate")["tensors"]} == made["formats"].keys()
    cli("inspect", "m.crate", "--html", "report.html")


@pytest.mark.parametrize("output", ["m.crate", "m.safetensors"])
def test_the_new_format_takes_statistics(cli, tmp_path, output):
    folder = tiny.write_model(tmp_path / "model", hidden_size=96, intermediate_size=96, num_hidden_layers=1)
    (tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS))
    (made,) = cli.json("quantize", folder, "--type", "DOZEN", "--text", "text.txt", "-o", output)["artifacts"]
    assert made["formats"]["DOZEN"]["tensors"] == 9
    assert 0.003 < largest_error(cli, output, load_file(folder / "model.safetensors")) < 0.005


def test_verify_finds_damage_in_the_new_target(cli, mixer, tmp_path):
    crate = tmp_path / "m.crate"
    cli("quantize", mixer, "--type", "Q8_0", "-o", crate)
    crate.write_bytes(crate.read_bytes()[:-1] + b"?")
    assert "do not match their checksums: norm.weight" in cli("verify", crate, status=1).stderr


def test_the_source_and_the_family_reach_gguf_but_the_format_does_not(cli, mixer, out):
    cli("quantize", mixer, "--type", "Q8_0", "-o", out)
    assert formats(out)["blk.1.mix.weight"] == "Q8_0" and largest_error(cli, out, WEIGHTS) < 0.006
    assert "GGUF cannot hold DOZEN" in cli("quantize", mixer, "--type", "DOZEN", "-o", out, status=2).stderr


def test_the_family_reaches_mlx_with_its_own_names_and_config(cli, mixer, tmp_path):
    cli("quantize", mixer, "--target", "mlx", "--type", "AFFINE8:32", "-o", "mlx/")
    config = json.loads((tmp_path / "mlx/config.json").read_text())
    assert (config["model_type"], config["mix_size"]) == ("mixer_lm", 2 * WIDTH)
    stored = {tensor["name"]: tensor for tensor in cli.json("inspect", "mlx")["tensors"]}
    assert stored["model.stack.1.mix_proj.weight"]["shape"] == [2 * WIDTH, WIDTH]
    assert stored["model.stack.1.mix_proj.weight"]["format"] == "AFFINE8:32"
    assert largest_error(cli, "mlx", WEIGHTS) < 0.01


def test_the_family_reaches_compressed_tensors(cli, mixer, tmp_path):
    cli("quantize", mixer, "--target", "compressed-tensors", "--type", "INT8", "-o", "packed/")
    config = json.loads((tmp_path / "packed/config.json").read_text())
    (group,) = config["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["model.stack.0.mix", "model.stack.1.mix"]
    # That runtime's modules hold [outputs, inputs], under its own prefix. `restore` turns them back.
    stored = {tensor["name"]: tensor for tensor in cli.json("inspect", "packed")["tensors"]}
    assert stored["model.stack.1.mix.weight"]["shape"] == [2 * WIDTH, WIDTH]
    assert largest_error(cli, "packed", {f"model.{name}": values for name, values in WEIGHTS.items()}) < 0.01


def test_eval_reads_the_new_target(cli, original, out):
    for artifact in (out, "m.crate"):
        cli("quantize", original, "--type", "Q4_0", "-o", artifact)
    theirs, ours = cli.json("eval", out, "m.crate", "--against", original)["artifacts"]
    assert ours["kl"] == pytest.approx(theirs["kl"], rel=1e-4) and ours["kl"] > 0


def test_a_format_without_kernels_is_placed_on_cpu_and_needs_no_packed_gemm(cli, tmp_path):
    left, right = WEIGHTS["words.weight"][:2, :24], WEIGHTS["words.weight"][2:5, :24]
    ops = [op("LOAD", [], "a", data=left.tolist()), op("LOAD", [], "b", data=right.tolist())]
    ops += [op("QUANTIZE", ["a"], "q", format="DOZEN"), op("TRANSPOSE", ["b"], "t"), op("GEMM", ["q", "t"], "c")]
    ir = write_ir(tmp_path / "ir.json", *ops, op("EMIT", ["c"], "out"))
    cli("lower", ir, "--backend", "cuda", "-o", "program")
    assert cli.json("inspect", "program")["placement"] == ["cpu"] * 4 + ["cuda", "cpu"]
    cli("run", ir, "-o", "c.safetensors")
    np.testing.assert_allclose(load_file("c.safetensors")["out"], left @ right.T, atol=1e-3)
