import json
import runpy
import shutil
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from outside import ROOT
from programs import op, write_ir
from safetensors import safe_open

FIXTURES = ROOT / "tests/fixtures"


@cache
def validator(name):
    return Draft202012Validator(json.loads((ROOT / f"schemas/{name}.schema.json").read_text()))


def check(name, document):
    validator(name).validate(document if isinstance(document, dict) else json.loads(Path(document).read_text()))


def manifest_of(path):
    with safe_open(path, "np") as file:
        return next(json.loads(text) for text in file.metadata().values() if '_version"' in text)


def test_the_schemas_are_current():
    made = runpy.run_path(ROOT / "schemas/generate.py")["schemas"]()
    assert made == {path.name: path.read_text() for path in (ROOT / "schemas").glob("*.json")}, "run `make schemas`"
    for text in made.values():
        Draft202012Validator.check_schema(json.loads(text))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("plan", "*-plan.json"),
        ("ir", "*-ir.json"),
        ("program", "*/program.json"),
        ("record", "*.run.json"),
        ("statistics", "*.stats"),
        ("container", "forms.safetensors"),
    ],
)
def test_what_earlier_releases_wrote(name, pattern):
    paths = list(FIXTURES.glob(f"*/{pattern}"))
    assert paths
    for path in paths:
        check(name, path if path.suffix == ".json" else manifest_of(path))


def test_what_the_commands_write_and_print(cli, tmp_path):
    shutil.copytree(FIXTURES / "0.1/model", "model")
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    for name, command in [
        ("calibrate-result", "calibrate model --text text.txt -o m.stats"),
        ("plan-result", "plan model --target roll --type INT4 --quantum-policy force -o plan.json"),
        ("build-ir-result", "build-ir plan.json -o ir.json"),
        ("lower-result", "lower ir.json --backend qsharp -o program"),
        ("run-result", "run plan.json -o m.safetensors"),
        ("run-result", "quantize model --type Q8_0 --stats m.stats -o m.gguf"),
        ("run-result", "quantize model --type INT8 --target compressed-tensors -o folder"),
        ("run-result", "restore m.gguf -o back.safetensors"),
        ("eval-result", "eval m.gguf --against model --text text.txt"),
        ("verify-result", "verify m.safetensors --blocks 1"),
        ("verify-result", "verify folder"),
        ("doctor", "doctor"),
    ]:
        check(name, cli.json(*command.split()))
    written = {"plan": "plan.json", "ir": "ir.json", "program": "program/program.json", "trace": "program/trace.json"}
    for name, path in [*written.items(), *(("record", path) for path in tmp_path.glob("*.run.json"))]:
        check(name, path)
    check("statistics", manifest_of("m.stats"))
    check("container", manifest_of("m.safetensors"))
    for path in [*written.values(), "model", "m.stats", "m.gguf", "m.gguf.run.json", "m.safetensors", "folder"]:
        check("inspect-result", cli.json("inspect", path))
    Path("m.gguf.run.json").unlink()
    check("verify-result", cli.json("verify", "m.gguf"))
    check("error", cli.json("inspect", "absent.json", status=2))


def test_short_forms(tmp_path):
    check("plan", {"fc.weight": {"decision": "QUANTIZE", "cost_params": {"bits": 4}}})
    ops = op("LOAD", [], "a", data=[[1, 2], [3, 4]]), op("GEMM", ["a", "a"], "b"), op("EMIT", ["b"], "out")
    check("ir", write_ir(tmp_path / "ir.json", *ops))


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("plan", {"w": {"decision": "SHRINK"}}),
        ("plan", {"w": {"decision": "QUANTIZE", "cost_param": {}}}),
        ("plan", {"plan_version": 2, "tensors": {}}),
        ("ir", {"ops": [op("FOLD", [], "a")]}),
        ("ir", {"ops": [op("FACTOR", ["a"], "b", rank=0)]}),
        ("record", {"record_version": 1}),
        ("inspect-result", {"kind": "gguf"}),
    ],
)
def test_mistakes_are_caught(name, document):
    assert not validator(name).is_valid(document)
