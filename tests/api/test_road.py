"""The four stages, their documents, and the record."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
import tiny
from numpy.testing import assert_array_equal
from outside import formats, weights
from programs import op
from safetensors.numpy import load_file

import tensorroll_cli as tensorroll
from tensorroll_cli import _native
from tensorroll_cli.sources import scan

DOWN = "model.layers.0.mlp.down_proj.weight"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def plan(cli, model, tmp_path):
    cli("plan", model, "--bits", 5, "-o", "plan.json")
    return tmp_path / "plan.json"


@pytest.fixture
def ir(cli, plan, tmp_path):
    cli("build-ir", plan, "-o", "ir.json")
    return tmp_path / "ir.json"


@pytest.mark.parametrize("threads", [1, 5])
def test_stage_by_stage_gives_the_bytes_of_quantize(cli, model, plan, ir, built, out, threads):
    expected = built(model, "--bits", 5, "--threads", 2)
    cli("plan", model, "--bits", 5, "-o", "again.json", "--threads", threads)
    assert plan.with_name("again.json").read_bytes() == plan.read_bytes()
    cli("lower", ir, "--backend", "cpu", "-o", "program")
    for work in (plan, ir, "program"):
        out.unlink()
        cli("run", work, "-o", out, "--threads", threads)
        assert out.read_bytes() == expected
    assert json.loads(plan.read_text())["bytes"] == len(expected)
    assert str(model.parent).encode() not in expected


@pytest.mark.parametrize("name", _native.instruction_sets())
def test_every_instruction_set_plans_and_writes_the_same(name, model, built, monkeypatch):
    expected = built(model, "--bits", 4)
    monkeypatch.setenv("TENSORROLL_INSTRUCTION_SET", name)
    assert built(model, "--bits", 4) == expected


def test_pieces_that_cut_through_heads_give_the_same_bytes(tmp_path, built, monkeypatch):
    folder = tiny.write_model(tmp_path / "model", head_dim=24, attention_bias=True)
    expected = built(folder)
    monkeypatch.setattr(scan, "CHUNK_WEIGHTS", 1024)
    assert built(folder) == expected


def test_the_python_api(model, built, out):
    expected = built(model, "--size", "900kB")
    program = tensorroll.lower(tensorroll.build_ir(tensorroll.plan(model, tensorroll.Budget(size="900kB"))))
    assert tensorroll.run(program, out).artifacts[0].sha256 == hashlib.sha256(expected).hexdigest()
    assert tensorroll.quantize(model, out, tensorroll.Budget(size=900_000))[0].artifacts[0].bytes == len(expected)
    assert tensorroll.verify(out).ok
    with pytest.raises(tensorroll.TensorRollError, match="exactly one"):
        tensorroll.Budget(size=1, bits=4)


def test_the_main_job_imports_no_torch(model, out):
    script = "import sys, tensorroll_cli as t; t.quantize(*sys.argv[1:], t.Budget(bits=5)); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, model, out], text=True).split()
    assert "numpy" in modules and not {"torch", "transformers", "safetensors"} & set(modules)


def test_the_record_states_what_ran(cli, ir, out):
    cli("run", ir, "-o", out)
    record, data = json.loads(out.with_name("out.gguf.run.json").read_text()), out.read_bytes()
    assert record["artifacts"] == [{"path": "out.gguf", "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}]
    assert [op["op"] for op in record["ops"]] == [op["op"] for op in json.loads(ir.read_text())["ops"]]
    assert all(op["state"] == "EXECUTED" and op["ms"] >= 0 and op["detail"]["digest"] for op in record["ops"])


def test_editing_a_plan(cli, model, plan, out):
    def change(content):
        content["tensors"][DOWN]["format"] = "q8_0"
        content["tensors"]["lm_head.weight"]["decision"] = "preserve"

    edit(plan, change)
    assert "more than the" in cli("run", plan, "-o", out).stderr
    assert formats(out)["blk.0.ffn_down.weight"] == "Q8_0"
    assert_array_equal(weights(out)["output.weight"], load_file(model / "model.safetensors")["lm_head.weight"])
    assert cli("inspect", plan).stdout.count("edited since") == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_windows_saves_it(cli, model, plan, built, out, encoding):
    expected = built(model, "--bits", 5)
    plan.write_text(plan.read_text(), encoding=encoding, newline="\r\n")
    cli("run", plan, "-o", out)
    assert out.read_bytes() == expected


def test_a_short_plan(cli, model, tmp_path, out):
    tiny.edit_json(tmp_path / "short.json", **{DOWN: {"decision": "QUANTIZE", "cost_params": {"bits": 4, "seed": 0}}})
    assert "--model" in cli("run", "short.json", "-o", out, status=2).stderr
    cli("run", "short.json", "--model", model, "-o", out)
    assert {name: format for name, format in formats(out).items() if format != "F32"} == {
        "blk.0.ffn_down.weight": "Q4_K"
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({DOWN[:-1]: {"decision": "PRESERVE"}}, f"did you mean {DOWN}"),
        ({DOWN: {"decision": "QUANTIZE", "fromat": "Q4_0"}}, "did you mean format"),
        ({DOWN: {"decision": "QUANTIZE", "format": "Q4K"}}, "did you mean Q4_K"),
        ({"target": "gguf", "tensors": {DOWN: {"decision": "FACTORIZE"}}}, "gguf cannot hold FACTORIZE"),
        ({"lm_head.weight": {"decision": "MERGED"}}, "identical to the embedding"),
        ({"model.norm.weight": {"decision": "QUANTIZE"}}, "only as F32"),
        ({"plan_version": 99, "tensors": {}}, "upgrade tensorroll"),
    ],
)
def test_a_wrong_plan_is_refused_by_name(cli, model, tmp_path, entry, message):
    tiny.edit_json(tmp_path / "short.json", **entry)
    assert message in cli("build-ir", "short.json", "--model", model, "-o", "ir.json", status=2).stderr


def test_an_ir_written_by_hand(cli, model, tmp_path, out):
    ops = [
        op("LOAD", [], "a", data=[1, 2, 3, 4, 5, 6], shape=[3, 2]),
        op("LOAD", [], "unused", data=[1]),
        op("TRANSPOSE", ["a"], "b"),
        op("gather", ["b"], "c", order=[1, 0]),
        op("QUANTIZE", ["c"], "d", bits=4),
        op("EMIT", ["d"], "result"),
    ]
    tiny.edit_json(tmp_path / "ir.json", ir_version=1, ops=ops)
    cli("run", "ir.json", "--model", model, "-o", out)
    assert formats(out) == {"result": "F16"}
    assert_array_equal(weights(out)["result"], np.array([[2, 4, 6], [1, 3, 5]]))
    assert cli.json("inspect", "out.gguf.run.json")["ops"][1]["state"] == "NOT EXECUTED"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (
            op("EMIT", ["weigths"], "b"),
            "op 1 (EMIT b): no earlier op defines its input 'weigths'; did you mean weights",
        ),
        (op("QUANTIZE", ["weights"], "b", format="Q4_0"), "rows of 2 values do not split into Q4_0 blocks of 32"),
        (op("TRANSPOSE", ["weights"], "b"), "must be a matrix"),
        (op("GATHER", ["weights"], "b", order=[0, 0]), "each of 0 ... n-1 once"),
        (op("QUANTISE", ["weights"], "b"), "did you mean QUANTIZE"),
        (op("QUANTIZE", ["weights"], "b", bits=16), "stores nothing"),
    ],
)
def test_a_wrong_ir_is_refused_by_name(cli, model, tmp_path, second, message):
    tiny.edit_json(tmp_path / "ir.json", ir_version=1, ops=[op("LOAD", [], "weights", data=[1, 2]), second])
    assert message in cli("lower", "ir.json", "--model", model, "-o", "program", status=2).stderr


def test_an_edited_program_is_refused(cli, ir, tmp_path, out):
    cli("lower", ir, "-o", "program")
    edit(tmp_path / "program/program.json", lambda content: content["ir"]["ops"][1]["params"].update(format="F16"))
    assert "run `lower` again" in cli("run", "program", "-o", out, status=2).stderr


def test_weights_changed_after_planning_fail_the_run_and_keep_the_earlier_output(cli, model, plan, out):
    cli("run", plan, "-o", out)
    before = {path: path.read_bytes() for path in out.parent.glob("out.gguf*")}
    tiny.edit_weights(model, lambda tensors: tensors[DOWN][7, 7].add_(1))
    assert f"{DOWN} in" in cli("run", plan, "-o", out, status=2).stderr

    failed = out.with_name("out.gguf.failed.json")
    assert {path: path.read_bytes() for path in out.parent.glob("out.gguf*") if path != failed} == before
    record = json.loads(failed.read_text())
    states = [op["state"] for op in record["ops"] if op["outputs"][0].startswith(DOWN)]
    assert states == ["FAILED", "NOT EXECUTED", "NOT EXECUTED"] and record["artifacts"] == []


def test_a_moved_checkpoint(cli, model, plan, built, out):
    expected = built(model, "--bits", 5)
    moved = model.rename(model.with_name("d\u00e9plac\u00e9 here"))
    assert "--model" in cli("run", plan, "-o", out, status=2).stderr
    cli("run", plan, "--model", moved, "-o", out)
    assert out.read_bytes() == expected


def test_a_merged_head_that_has_changed_is_not_dropped(cli, model, original, out):
    tiny.edit_weights(model, lambda tensors: tensors["lm_head.weight"].copy_(tensors["model.embed_tokens.weight"]))
    cli("plan", model, "--bits", 5, "-o", "plan.json")
    assert "lm_head.weight in" in cli("run", "plan.json", "--model", original, "-o", out, status=2).stderr


def test_an_ir_that_is_no_longer_a_model_gets_a_warning(cli, ir, out):
    assert not cli("run", ir, "-o", out).stderr
    edit(ir, lambda content: content["ops"].pop())
    assert "output.weight is missing" in cli("run", ir, "-o", out).stderr


def test_a_document_never_replaces_a_model(cli, model, out):
    assert "writes JSON" in cli("plan", model, "--bits", 5, "-o", out, status=2).stderr
