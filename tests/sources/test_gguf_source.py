"""A GGUF file of any architecture as the model."""

import json
import subprocess
import sys

import converted
import gguf
import numpy as np
import pytest
import tiny
from numpy.testing import assert_allclose
from outside import call, formats, llama_logits, metadata, weights

from tensorroll_cli.execution import piece_writer

MATRICES = {"token_embd.weight": (96, 256), "blk.0.novel.weight": (64, 256), "blk.0.ffn_up_exps.weight": (3, 32, 256)}
FLOATS = {
    "blk.0.attn_norm.weight": ((256,), "F32"),
    "blk.0.kept_by_the_converter.weight": ((32, 256), "F32"),
    "blk.0.ssm_conv1d.weight": ((256, 32), "F16"),
    "blk.0.novel.bias": ((32, 256), "BF16"),
    "v.patch_embd.weight": ((8, 3, 4, 32), "F16"),
    "v.position_embd.weight": ((32, 256), "F16"),
    "blk.0.ragged.weight": ((32, 48), "F16"),
}


def tensors(kind):
    random = np.random.default_rng(0)
    shapes = {name: (shape, kind) for name, shape in MATRICES.items()} | FLOATS
    made = {name: (random.standard_normal(shape, np.float32), own) for name, (shape, own) in shapes.items()}
    return made | {"blk.0.table.weight": (np.arange(64, dtype=np.int32).reshape(2, 32), None)}


def every_type(writer):
    for kind in gguf.GGUFValueType:
        if kind.name not in ("STRING", "ARRAY"):
            writer.add_key_value(f"x.{kind.name}", 1, kind)
            writer.add_key_value(f"x.many_{kind.name}", [1, 0], gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("x.texts", ["caf\u00e9", "", "[bold]"])
    writer.add_file_type(32)
    writer.add_string("quantize.imatrix.file", "/home/someone/imatrix.dat")
    writer.add_custom_alignment(64)


@pytest.fixture
def source(tmp_path):
    return converted.write(tmp_path / "in.gguf", tensors("BF16"), every_type)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_matrices_are_encoded_and_the_rest_is_copied(cli, tmp_path, out, kind):
    source = converted.write(tmp_path / "in.gguf", tensors(kind))
    cli("quantize", source, "--type", "Q6_K", "-o", out)
    assert formats(out) == formats(source) | dict.fromkeys(MATRICES, "Q6_K")
    before, after = converted.raw(source), converted.raw(out)
    assert all(before[name] == after[name] for name in before.keys() - MATRICES.keys())
    for tensor in (one for one in gguf.GGUFReader(out).tensors if one.name in MATRICES):
        assert_allclose(gguf.dequantize(tensor.data, tensor.tensor_type), tensors(kind)[tensor.name][0], atol=0.09)
    assert cli.json("verify", out)["ok"]


def test_keys_keep_their_types_but_for_those_of_the_encoding(cli, source, out):
    cli("quantize", source, "--bits", 14, "--metadata", "x.UINT16=7", "--metadata", "general.name=mine", "-o", out)
    before, after = (gguf.GGUFReader(path).fields for path in (source, out))
    assert len(own := [key for key in before if key.startswith("x.")]) == 23
    assert all(before[key].types == after[key].types for key in own)
    found = metadata(out)
    assert {key: found[key] for key in own} == {key: before[key].contents() for key in own} | {"x.UINT16": 7}
    assert found["general.name"] == "mine" and found["general.file_type"] != 32 and "quantize.imatrix.file" not in found
    said = cli("quantize", source, "--bits", 14, "--metadata", "x.UINT8=300", "-o", out, status=2).stderr
    assert "x.UINT8" in said


def test_narrower_tensors_are_copied_unless_they_are_all(cli, tmp_path, out, refused):
    stack, given = "blk.0.ffn_up_exps.weight", tensors("BF16")
    assert "nothing is left to encode" in refused(converted.write(tmp_path / "small.gguf", tensors("Q4_0")))
    source = converted.write(tmp_path / "in.gguf", given | {stack: (given[stack][0], "MXFP4")})
    assert "MXFP4" in cli("quantize", source, "--size", "165kB", "-o", out).stderr
    assert converted.raw(out)[stack] == converted.raw(source)[stack] and out.stat().st_size <= 165_000
    assert "only a .gguf" in cli("quantize", source, "--bits", 9, "-o", "m.safetensors", status=2).stderr


def test_any_part_of_a_split_file_stands_for_the_whole(cli, tmp_path, built, out):
    whole = built(converted.write(tmp_path / "in.gguf", tensors("F16")), "--type", "Q4_K")
    converted.write(tmp_path / "in.gguf", tensors("F16"), split_max_tensors=4)
    first, second, third = sorted(tmp_path.glob("in-*"))
    assert built(first, "--type", "Q4_K") == built(third, "--type", "Q4_K") == whole
    assert "is the input" in cli("quantize", first, "--type", "Q4_K", "-o", second, status=2).stderr
    second.unlink()
    assert second.name in cli("quantize", first, "--type", "Q4_K", "-o", out, status=2).stderr


def test_a_file_cut_short_and_a_weight_that_is_no_number(source, refused):
    source.write_bytes(source.read_bytes()[:-2000])
    assert "cut short" in refused(source, "--type", "Q4_K")
    (given := tensors("F16"))["blk.0.ffn_up_exps.weight"][0][2, 1, 1] = np.nan
    assert "blk.0.ffn_up_exps.weight" in refused(converted.write(source, given), "--type", "Q4_K")


def test_the_stages_a_ladder_and_a_resumed_run_write_the_same(cli, source, built, stopped, tmp_path):
    wanted = built(source, "--bits", 13)
    cli("plan", source, "--bits", 13, "-o", "plan.json")
    cli("build-ir", "plan.json", "-o", "ir.json")
    cli("lower", "ir.json", "--backend", "cpu", "-o", "program")
    calls = stopped(piece_writer, "write_at", 9, "run", "program", "-o", "staged.gguf")
    cli("run", "program", "-o", "staged.gguf")
    resumed = len(calls)
    cli("quantize", source, "--bits", 13, "--bits", 14, "-o", "m-{budget}.gguf")
    assert (tmp_path / "staged.gguf").read_bytes() == (tmp_path / "m-13.gguf").read_bytes() == wanted
    assert 0 < resumed < (len(calls) - resumed) / 2


def test_it_needs_no_torch(source, out):
    script = "import sys; sys.modules['torch'] = None; from tensorroll_cli.commands.app import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "quantize", source, "--bits", "14", "-o", out, "--json"], capture_output=True
    )
    assert json.loads(done.stdout)["artifacts"][0]["bytes"] == out.stat().st_size


@pytest.mark.usefixtures("llama_cpp_on_path")
def test_llama_cpp_runs_the_result_and_scores_it(cli, original, built, out, tmp_path):
    """It comes to the same weights as the checkpoint does."""
    cli("quantize", original, "--type", "F32", "-o", full := tmp_path / "full.gguf")
    (text := tmp_path / "text.txt").write_text("".join(tiny.CORPUS * 8))
    call("llama-imatrix", "-m", full, "-f", text, "-c", 128, "--chunks", 2, "-o", "imatrix.gguf")
    asked = ("--bits", 5, "--imatrix", "imatrix.gguf")
    cli("quantize", original, *asked, "-o", native := tmp_path / "native.gguf")
    built(full, *asked)
    assert formats(out) == formats(native) and len(set(formats(out).values())) > 2
    assert all(np.array_equal(values, weights(native)[name]) for name, values in weights(out).items())
    assert np.array_equal(llama_logits(out, "The fox"), llama_logits(native, "The fox"))

    (ours,) = cli.json("eval", out, "--against", original, "--text", text)["artifacts"]
    theirs = cli.json("eval", out, "--against", full, "--text", text)
    assert theirs["runtime"] == "llama-perplexity" and theirs["artifacts"][0]["kl"] == pytest.approx(ours["kl"], 0.3)
    (chats := tmp_path / "chats.json").write_text(
        json.dumps([{"prompt": line, "completion": line} for line in tiny.CORPUS])
    )
    assert "llama-perplexity" in cli("eval", out, "--against", full, "--text", chats).stdout
    assert "cannot be calibrated" in cli("quantize", full, "--bits", 5, "--calibrate", "-o", out, status=2).stderr
