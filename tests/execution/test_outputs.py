"""Outputs appear whole or not at all, and `verify` knows when they have changed."""

import errno
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

import tensorroll_cli as tensorroll
from tensorroll_cli.execution import piece_writer
from tensorroll_cli.runtime.files import replacing


@pytest.mark.parametrize("with_record", [True, False])
def test_verify_catches_one_flipped_bit_anywhere(cli, model, built, out, with_record):
    data = built(model, "--type", "Q3_K")
    if not with_record:
        out.with_name("out.gguf.run.json").unlink()
    cli("verify", out)
    header_bytes, chance = gguf.GGUFReader(out).data_offset, random.Random(5)
    places = [*range(0, 160, 3), *chance.sample(range(header_bytes), 60), *chance.sample(range(len(data)), 20)]
    for at in (*places, *range(header_bytes - 70, header_bytes + 1, 2), len(data) - 1):
        out.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        assert not tensorroll.verify(out).ok, at
    assert "output.weight" in cli("verify", out, status=1).stderr
    for changed in (data[:-1], data + b"\0", data[:300]):
        out.write_bytes(changed)
        assert cli.json("verify", out, status=1)["ok"] is False


def test_verify_does_not_vouch_for_other_files(cli, model):
    assert "did not write it" in cli("verify", model / "model.safetensors", status=2).stderr


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_output_that_is_an_input(cli, model, out, link):
    before = (model / "model.safetensors").read_bytes()
    link(model / "model.safetensors", out)
    assert "is the input" in cli("quantize", model, "--bits", 5, "-o", out, status=2).stderr
    assert "is the input" in cli("plan", model, "--bits", 5, "-o", model / "config.json", status=2).stderr
    cli("plan", model, "--bits", 5, "-o", "plan.json")
    assert "is the input" in cli("build-ir", "plan.json", "-o", "plan.json", status=2).stderr
    assert (model / "model.safetensors").read_bytes() == before


def test_outputs_that_cannot_be_right(cli, model, out):
    out.mkdir()
    assert "regular file" in cli("quantize", model, "--bits", 5, "-o", out, status=2).stderr
    assert "end the name in .gguf" in cli("quantize", model, "--bits", 5, "-o", "out.bin", status=2).stderr
    cli("plan", model, "--bits", 5, "-o", "plan.json")
    assert "contradicts" in cli("run", "plan.json", "-o", "out.safetensors", status=2).stderr


def test_a_second_run_on_one_output_is_refused(cli, model, out):
    with replacing(out.with_name("out.gguf.run.json")):
        assert "another run" in cli("quantize", model, "--bits", 5, "-o", out, status=2).stderr
    assert not out.exists()


@pytest.mark.parametrize(
    ("trouble", "status"), [(OSError(errno.ENOSPC, "No space left on device"), 1), (KeyboardInterrupt(), 130)]
)
def test_trouble_while_writing_keeps_the_earlier_output(cli, model, built, out, monkeypatch, trouble, status):
    before = built(model)

    def fail(*arguments):
        raise trouble

    with monkeypatch.context() as patch:
        patch.setattr(piece_writer, "write_at", fail)
        assert cli.json("quantize", model, "--bits", 5, "-o", out, status=status)["exit_status"] == status
    assert out.read_bytes() == before and tensorroll.verify(out).ok
    ops = json.loads(out.with_name("out.gguf.failed.json").read_text())["ops"]
    assert not [op for op in ops if op["op"] == "EMIT" and op["state"] == "EXECUTED"]
    built(model)
    assert sorted(path.name for path in out.parent.glob("out.*")) == ["out.gguf", "out.gguf.run.json"]


@pytest.mark.parametrize(("name", "message"), [("new/", "names a folder"), ("-", "standard stream")])
def test_names_that_are_no_file(cli, original, out, name, message):
    cli("plan", original, "--type", "Q8_0", "-o", "plan.json")
    cli("run", "plan.json", "-o", out)
    for command in [
        ("quantize", original, "--type", "Q8_0", "--target", "gguf", "-o"),
        ("plan", original, "--type", "Q8_0", "-o"),
        ("calibrate", original, "-o"),
        ("build-ir", "plan.json", "-o"),
        ("run", "plan.json", "-o"),
        *[("restore", out, "-o")] * (not name.endswith("/")),
        ("inspect", out, "--html"),
    ]:
        assert message in cli(*command, name, status=2).stderr and not Path(name).exists()


def test_a_link_to_standard_output_is_not_replaced(original, tmp_path):
    (link := tmp_path / "stdout").symlink_to("/dev/stdout")
    with (tmp_path / "page.html").open("w") as page:
        command = [sys.executable, "-m", "tensorroll_cli", "inspect", original, "--html", link]
        done = subprocess.run(command, stdout=page, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "standard stream" in done.stderr and link.is_symlink()
