"""An output replaces an empty file, or our own unchanged one. Anything else needs --force."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import converted
import families
import numpy as np
import pytest
import tiny
from outside import ROOT

import tensorroll_cli as tensorroll
from tensorroll_cli.execution import piece_writer
from tensorroll_cli.runtime import files

COMMANDS = {
    "m.gguf": "quantize model --type Q8_0 -o",
    "m.safetensors": "quantize model --type INT8 -o",
    "ran.gguf": "run given.json -o",
    "plain.safetensors": "restore given.safetensors -o",
    "plan.json": "plan model --type Q8_0 -o",
    "ir.json": "build-ir given.json -o",
    "report.json": "doctor -o",
    "page.html": "inspect given.json --html",
    "m.stats": "calibrate model --tokens 32 -o",
}
FOLDERS = {
    "quantize model --type 8bit --target mlx -o out": "tokenizer_config.json",
    "quantize model --type INT8 --target compressed-tensors -o out": "config.json",
    "restore given.safetensors -o out/": "model.safetensors",
    "lower given-ir.json --backend cuda -o out": "program.json",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = tiny.write_model(folder / "model", num_hidden_layers=1)
    plan = tensorroll.plan(model, tensorroll.Budget(type="Q8_0"))
    plan.write(folder / "given.json")
    tensorroll.build_ir(plan).write(folder / "given-ir.json")
    tensorroll.quantize(model, folder / "given.safetensors", tensorroll.Budget(type="INT8"))
    families.write_text(folder)
    return folder


@pytest.fixture(autouse=True)
def here(inputs, tmp_path):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def change(path):
    """One digit, so that the size stays and JSON still parses."""
    data = bytearray(path.read_bytes())
    data[max(data.rfind(digit, 0, len(data) - 40) for digit in b"2345678")] ^= 1
    path.write_bytes(data)
    return data


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file(cli, name):
    command, path = [*COMMANDS[name].split(), name], Path(name)
    path.write_text('{"mine": true}')
    assert "--force" in cli(*command, status=2).stderr
    assert path.read_text() == '{"mine": true}'
    cli(*command, "--force")
    path.write_bytes(b"")
    cli(*command)
    cli(*command)
    if name != "m.stats":
        changed = change(path)
        assert f"{name}: tensorroll did not write it, or it has changed" in cli(*command, status=2).stderr
        assert path.read_bytes() == changed


@pytest.mark.parametrize("command", FOLDERS)
def test_a_folder(cli, command):
    cli(*command.split())
    cli(*command.split())
    written = contents("out")
    change(Path("out", FOLDERS[command]))
    Path("out/notes.txt").write_text("mine")
    changed = contents("out")
    assert FOLDERS[command] in cli(*command.split(), status=2).stderr
    assert contents("out") == changed
    cli(*command.split(), "--force")
    assert contents("out") == written | {"notes.txt": b"mine"}


def test_an_edited_kernel_source_is_kept(cli):
    cli("lower", "given-ir.json", "--backend", "cuda", "-o", "out")
    source = next(Path("out").glob("*.cu"))
    source.write_text("// mine")
    assert source.name in cli("lower", "given-ir.json", "--backend", "cpu", "-o", "out", status=2).stderr
    assert source.read_text() == "// mine"


def test_the_original_is_not_replaced_by_what_is_restored(cli):
    before = contents("model")
    for output in ("model/model.safetensors", "model", "model/"):
        cli("restore", "given.safetensors", "-o", output, status=2)
    assert contents("model") == before


def test_force_takes_out_of_a_folder_what_would_be_loaded_with_ours(cli):
    tiny.split_into_shards(folder := Path(shutil.copytree("model", "out")))
    (folder / "chat_template.jinja").write_text("another model's")
    cli("restore", "given.safetensors", "-o", "out", "--force")
    assert contents("out").keys() == contents("model").keys()


def test_force_never_replaces_an_input(cli):
    cli("quantize", "model", "--type", "F16", "--split-size", "100kB", "-o", "m.gguf")
    first = min(Path().glob("m-*.gguf"))
    for output in (first, "m.gguf"):
        assert "is the input" in cli("quantize", first, "--type", "Q8_0", "-o", output, "--force", status=2).stderr
    assert tensorroll.verify(first).ok


def test_our_checksums_serve_where_the_record_has_gone(cli):
    for command in ("quantize model --type Q8_0 -o m.gguf", next(iter(FOLDERS))):
        cli(*command.split())
        Path(f"{command.split()[-1]}.run.json").unlink()
        cli(*command.split())


def test_what_an_earlier_release_wrote_is_replaced(cli):
    shutil.copytree(ROOT / "tests/fixtures/0.2", "old")
    cli("quantize", "model", "--type", "Q8_0", "-o", "old/parts.gguf")
    assert [path.name for path in Path("old").glob("*.gguf")] == ["parts.gguf"]


@pytest.mark.parametrize("name", ["m-00001-of-00002.gguf", "m.gguf.run.json", "m.gguf.failed.json", "m.gguf.partial"])
def test_another_tools_file_under_a_name_that_goes_with_the_output(cli, name):
    theirs = converted.write(Path(name), {"w": (np.ones((1, 32), np.float32), "F32")}).read_bytes()
    assert name in cli("quantize", "model", "--type", "Q8_0", "--split-size", "90kB", "-o", "m.gguf", status=2).stderr
    assert Path(name).read_bytes() == theirs


def test_a_file_that_arrives_during_the_run_is_kept_and_so_is_the_work(cli, monkeypatch):
    write_at, command = piece_writer.write_at, ("quantize", "model", "--type", "Q8_0", "-o", "m.gguf")

    def write_and_intrude(*arguments):
        Path("m.gguf").write_text("mine")
        write_at(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(piece_writer, "write_at", write_and_intrude)
        cli(*command, status=2)
    assert Path("m.gguf").read_text() == "mine"
    assert "Encoding: carrying on" in cli(*command, "--force").stderr


def test_the_python_api_has_the_same_rule(cli):
    plan = tensorroll.plan("model", budget := tensorroll.Budget(type="Q8_0"))
    tiny.edit_json(Path("given.json"), budget="mine")
    Path("m.gguf").write_text("mine")
    for attempt in (lambda: plan.write("given.json"), lambda: tensorroll.quantize("model", "m.gguf", budget)):
        with pytest.raises(tensorroll.TensorRollError, match="--force"):
            attempt()
    plan.write("given.json", force=True)
    tensorroll.quantize("model", "m.gguf", budget, running=tensorroll.RunOptions(force=True))
    assert json.loads(Path("given.json").read_text())["budget"] == "--type Q8_0" and tensorroll.verify("m.gguf").ok


@pytest.fixture(params=["tmpfs", "bind"])
def volume(request, tmp_path):
    (path := tmp_path / "out").mkdir()
    how = ["-t", "tmpfs", "none"] if request.param == "tmpfs" else ["--bind", path]
    if not shutil.which("mount") or subprocess.run(["mount", *how, path], capture_output=True).returncode:
        pytest.skip("this user cannot mount")
    (path / "lost+found").mkdir()
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.mark.parametrize("command", [*FOLDERS, "release model --preset Q8_0 --text text.txt -o out"])
def test_a_mount_point(cli, volume, command):
    cli(*command.replace("-o out", "-o plain").split())
    for _ in range(2):
        cli(*command.split())
        assert contents(volume) == contents("plain")
    assert not list(volume.glob(".*"))


def test_a_folder_that_nothing_can_be_written_beside(cli, stopped, monkeypatch, tmp_path):
    (volume := tmp_path / "root/volume").mkdir(parents=True)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != volume.parent)
    command = "restore", "given.safetensors", "-o", volume
    stopped(piece_writer, "write_at", 5, *command)
    assert files.journal_path(volume).parent == volume and "carrying on" in cli(*command).stderr
    cli(*command)
    assert list(volume.parent.iterdir()) == [volume]
    assert [path.name for path in volume.glob(".*")] == [".tensorroll.run.json"]
