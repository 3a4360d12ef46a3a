"""What each release wrote must open, whole, for good. Add a folder for a new version; never write an old one again."""

import json
import shutil
from pathlib import Path

import pytest
from rolls import relative_error, restored
from safetensors.torch import load_file

SUFFIXES = {"gguf": ".gguf", "roll": ".safetensors", "forms": ".safetensors", "folder": "", "parts": ".gguf"}
SUFFIXES |= {"matched": ".gguf", "padded": ".gguf", "stacks": "", "carrying": ".safetensors", "sealed": ".gguf"}


@pytest.fixture
def written(tmp_path):
    """A later version's folder holds only what it added, under new names."""
    for version in Path(__file__).with_name("fixtures").iterdir():
        shutil.copytree(version, tmp_path, dirs_exist_ok=True)
    return tmp_path


def assert_near(found, expected, most):
    assert {name: (t.shape, t.dtype) for name, t in found.items()} == {
        name: (t.shape, t.dtype) for name, t in expected.items()
    }
    assert max(relative_error(found[name], expected[name]) for name in expected) <= most


@pytest.mark.parametrize("name", SUFFIXES)
def test_artifacts_and_their_records(cli, written, name):
    artifact = written / f"{name}{SUFFIXES[name]}"
    report = cli.json("verify", artifact)
    assert report["ok"] and ("record" in report) == (name != "forms")
    # A last bit of F32 may tip a rounding to BF16.
    assert_near(restored(cli, artifact), load_file(written / f"{name}-restored.safetensors"), 1e-7)


@pytest.mark.parametrize("stage", ["plan.json", "ir.json", "program"])
@pytest.mark.parametrize("target", [name for name in SUFFIXES if name != "forms"])
def test_plans_ir_programs_and_statistics(cli, written, target, stage):
    """Error feedback may choose other codes on another machine, so they are held to the error that they had."""
    cli("inspect", f"{target}-{stage}")
    model = {"matched": "converted.gguf", "stacks": "mixture"}.get(target, "model")
    cli("run", f"{target}-{stage}", "--model", model, "-o", out := written / f"again{SUFFIXES[target]}")
    source = load_file(written / ("mixture" if target == "stacks" else "model") / "model.safetensors")
    found = restored(cli, out)
    for name, values in load_file(written / f"{target}-restored.safetensors").items():
        assert relative_error(found[name], source[name]) == pytest.approx(relative_error(values, source[name]), rel=0.3)


def test_documents_with_a_checksum_are_still_known_as_unchanged(cli, written):
    cli("build-ir", "sealed-plan.json", "--model", "model", "-o", "sealed-ir.json")
    cli("lower", "sealed-ir.json", "--model", "model", "-o", "sealed-program")
    cli("plan", "model", "--type", "Q8_0", "-o", "sealed-plan.json")
    assert cli.json("inspect", "sealed-plan.json")["budget"] == "--type Q8_0"


def test_the_files_that_a_container_carries(cli, written):
    cli("restore", "carrying.safetensors", "-o", "plain/")
    for name in ("config.json", "tokenizer.json"):
        assert Path("plain", name).read_bytes() == Path("model", name).read_bytes()


@pytest.mark.parametrize("name", ["qsharp"])
def test_a_program_with_its_kernels_and_gate_trace(cli, written, name, installed):
    cli("run", "gates-program", "--model", "model", "-o", out := written / "again.safetensors")
    assert_near(restored(cli, out), load_file(written / "model/model.safetensors"), 0.02)


def test_a_release_keeps_its_files_and_figures(cli, written):
    (artifact,), (before,) = (
        Path("released").glob("*.gguf"),
        json.loads(Path("released/release.json").read_text())["rows"],
    )
    stamp = artifact.stat().st_mtime_ns
    (row,) = cli.json("release", "model", "--preset", "Q8_0", "--stats", "model.stats", "-o", "released")["rows"]
    assert (row["files"], row["score"]["kl"]) == (before["files"], before["score"]["kl"])
    assert artifact.stat().st_mtime_ns == stamp
