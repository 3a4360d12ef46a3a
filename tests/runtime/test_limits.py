"""Past a limit, or where a file claims more than it holds: a refusal by name, before the work."""

import json
import shutil
import struct
import sys

import pytest
import tiny
from outside import ROOT
from programs import op, write_ir
from rolls import normal, restored, save

from tensorroll_cli.runtime import limits
from tensorroll_cli.runtime.errors import InputError
from tensorroll_cli.sources.windows import check_tiling
from tensorroll_cli.statistics.imatrix import Imatrix
from tensorroll_cli.targets import TARGETS
from tensorroll_cli.targets.safetensors_header import lay_out

STORED = ROOT / "tests/fixtures/0.1"
LOAD = op("LOAD", [], "v0", data=[[1, 2], [3, 4]])


def gguf(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest + bytes(1024)


def named(layout, *numbers):
    return struct.pack(f"<Q1s{layout}", 1, b"w", *numbers)


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


def of_shape(shape):
    return safetensors(json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}))


def container(manifest):
    return TARGETS["roll"].seal(lay_out({"tensorroll.sha256": "0" * 64, "tensorroll.roll": manifest}, []).header, [])


@pytest.mark.parametrize(
    ("limit", "path"),
    [
        *(("HEADER_BYTES", path) for path in ("model", "gguf.gguf", "roll.safetensors", "model.stats", "gguf-program")),
        *(("TENSORS", path) for path in ("model", "gguf.gguf", "roll.safetensors", "roll-plan.json", "gguf-program")),
        *(("DOCUMENT_BYTES", path) for path in ("gguf-plan.json", "roll-ir.json", "gguf.gguf.run.json")),
        *(("OPS", path) for path in ("gguf-ir.json", "roll-program")),
        ("ITEMS", "gguf.gguf"),
    ],
)
def test_each_reader_obeys_its_limits(cli, monkeypatch, limit, path):
    monkeypatch.setattr(limit := getattr(limits, limit), "most", 3)
    said = cli("inspect", STORED / path, status=2).stderr
    assert path in said and f"limit of 3 {limit.unit}; {limit.remedy}" in said


def test_the_docs_state_every_limit():
    text = (ROOT / "docs/checkpoints.md").read_text()
    stated = [one.most for one in vars(limits).values() if isinstance(one, limits.Limit)]
    assert all(f"| {most:,} |" in text for most in (*stated, limits.MOST_DEPTH, limits.MOST_RANK))


NO_VALUES = {"dtype": "F32", "shape": [0], "parts": [{"data": "w", "form": {"form": "leaf", "format": "FP8"}}]}
CLAIMS = {
    "tensors.gguf": (gguf(1 << 60, 0), "past the end"),
    "keys.gguf": (gguf(0, 1 << 60), "past the end"),
    "strings.gguf": (gguf(0, 1, named("IIQ", 9, 8, 1 << 60)), "past the end"),
    "axes.gguf": (gguf(1, 0, named("I", 65)), "64 axes"),
    "values.gguf": (gguf(1, 0, named("I2Q", 2, 1 << 63, 1 << 63)), "values in a tensor"),
    "offset.gguf": (gguf(1, 0, named("IQIQ", 1, 1, 99, (1 << 64) - 1)), "cut short"),
    "header.safetensors": (struct.pack("<Q", 10**9) + b"{}", "cut short"),
    "axes.safetensors": (of_shape([0] * 65), "64 axes"),
    "values.safetensors": (of_shape([0, 10**4000, 10**4000]), "values in a tensor"),
    "nested.safetensors": (safetensors('{"w":' * 5000), "JSON nesting"),
    "manifest.safetensors": (container("[" * 5000), "JSON nesting"),
    "version.safetensors": (container('{"roll_version": Infinity}'), "manifest cannot be read"),
    "empty.safetensors": (container(json.dumps({"roll_version": 1, "tensors": {"w": NO_VALUES}})), "has no values"),
    "bytes.json": (json.dumps({"tensors": {}, "bytes": 10**400, "weights": 1}).encode(), "at bytes"),
    "nested.json": (b'{"ops":' + b"[" * 128 + b"]" * 128 + b"}", "128 levels"),
    "deeper.json": (b"[" * 100_000, "128 levels"),
    "shape.json": (b'{"w": {"decision": "PRESERVE", "shape": [4194304, 4194304]}}', "values in a tensor"),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_what_a_file_claims(cli, tmp_path, name):
    data, message = CLAIMS[name]
    (tmp_path / name).write_bytes(data)
    assert message in (said := cli("inspect", name, status=2).stderr) and name in said


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<I", (1 << 32) - 1) + bytes(64),
        struct.pack("<II", 1, (1 << 32) - 1) + bytes(64),
        struct.pack("<II1sII", 1, 1, b"w", 1, (1 << 32) - 1),
        gguf(1, 0, struct.pack("<Q9sIQIQ", 9, b"w.in_sum2", 1, 8, 0, (1 << 64) - 1)),
    ],
    ids=["count", "name", "values", "offset"],
)
def test_what_an_importance_matrix_claims(tmp_path, data):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(InputError, match="not a whole importance matrix"):
        Imatrix(tmp_path / "m")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("PAD", {"length": 1 << 40})], "values in a tensor"),
        ([("RESHAPE", {"shape": [1] * 64 + [4]})], "64 axes"),
        ([("RECONSTRUCT", {"shape": [10**4000] * 2})], "values in a tensor"),
        ([("ROLL", {"depth": 13})], "less than or equal to 12"),
        ([("PAD", {"length": 1 << 30}), *[("ROLL", {"depth": 5})] * 6], "leaves in one value"),
        ([("BALANCE", {})] * 40, "32 forms"),
        ([("PRUNE", {}), *[("RESIDUAL", {})] * 400], "32 forms"),
    ],
)
def test_what_an_ir_would_grow_to(cli, tmp_path, monkeypatch, steps, message):
    monkeypatch.setattr(limits.LEAVES, "most", 1000)
    ops = [
        op(name, [f"v{at}"] * (1 + (name == "RESIDUAL")), f"v{at + 1}", **params)
        for at, (name, params) in enumerate([*steps, ("EMIT", {})])
    ]
    assert message in cli("lower", write_ir(tmp_path / "ir.json", LOAD, *ops), "-o", "program", status=2).stderr


def test_the_highest_form_is_read_back(cli, tmp_path):
    ops = [op("BALANCE", [f"v{at}"], f"v{at + 1}") for at in range(limits.HEIGHT.most - 1)]
    ir = write_ir(tmp_path / "ir.json", LOAD, *ops, op("EMIT", ops[-1]["outputs"], "w"))
    cli("run", ir, "-o", out := tmp_path / "out.safetensors")
    assert restored(cli, out)["w"].flatten().tolist() == pytest.approx([1, 2, 3, 4], rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim": 1 << 30}, "config.json: it is past the limit of 65,536 values"),
        ({"rope_scaling": {"type": "llama3", "original_max_position_embeddings": 10**400}}, "the most that runtimes"),
    ],
)
def test_enormous_numbers_in_a_config(tmp_path, refused, change, message):
    tiny.edit_json(shutil.copytree(STORED / "model", tmp_path / "model") / "config.json", **change)
    assert message in refused(tmp_path / "model")


@pytest.mark.parametrize(
    "words", [("--size", "9" * 400), ("--bits", "9" * 5000), ("--bits", 9, "--set", f"a{{{1 << 70}}}=F32")]
)
def test_enormous_numbers_in_flags(refused, words):
    assert words[-2].strip("-") in refused(STORED / "model", *words)


def test_a_shard_whose_name_no_file_can_have(cli, tmp_path):
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    tiny.edit_json(model / "model.safetensors.index.json", weight_map={"w": "x" * 300})
    assert "is not a file name" in cli("inspect", model).stderr


def test_half_a_surrogate_pair_in_a_name(cli, tmp_path, out):
    cli("run", write_ir(tmp_path / "ir.json", LOAD, op("EMIT", ["v0"], "w", tensor="w\ud800")), "-o", out)
    assert cli.json("inspect", out)["tensors"][0]["name"] == "w?"


def test_a_record_of_an_op_without_outputs(cli, tmp_path):
    record = json.loads((STORED / "gguf.gguf.run.json").read_text())
    tiny.edit_json(tmp_path / "record.json", **record | {"ops": [record["ops"][0] | {"outputs": []}]})
    assert "1 of 1 ops executed" in cli("inspect", "record.json").stdout


def lines_run_by(function, *arguments):
    lines, before = 0, sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        function(*arguments)
    finally:
        sys.settrace(before)
    return lines


def test_thousands_of_parts_are_checked_in_linear_work():
    boxes = [((i, i + 1), (j, j + 1)) for i in range(64) for j in range(64)]
    assert lines_run_by(check_tiling, (64, 64, 8), boxes) < 4.1 * lines_run_by(check_tiling, (16, 64, 8), boxes[:1024])
    for wrong, message in ((boxes[1:], "do not fill"), ([*boxes[1:], boxes[1]], "overlap")):
        with pytest.raises(InputError, match=message):
            check_tiling((64, 64, 8), wrong)


def test_a_preserved_tensor_with_no_name_is_restored(cli, tmp_path):
    source = save(tmp_path / "m.safetensors", {"": normal(4, 4)})
    cli("quantize", source, "--type", "F32", "-o", out := tmp_path / "out.safetensors")
    assert (restored(cli, out)[""].numpy() == normal(4, 4)).all()


def test_statistics_nested_too_deeply(cli, tmp_path):
    (tmp_path / "m.stats").write_bytes(lay_out({"tensorroll.statistics": "[" * 5000}, []).header)
    assert "JSON nesting" in cli("inspect", "m.stats", status=2).stderr
