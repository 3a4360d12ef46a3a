"""A command that stops, for any reason, carries on to the bytes of a clean run."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys

import families
import pytest
import tiny
from waiting import HANG_SECONDS, wait_until

import tensorroll_cli as tensorroll
from tensorroll_cli.calibration import calibrate, progress
from tensorroll_cli.calibration.evaluation import TorchScorer
from tensorroll_cli.execution import piece_writer
from tensorroll_cli.planning import losses
from tensorroll_cli.planning.roll.bands import Measurer
from tensorroll_cli.runtime import files


def record(path):
    return json.loads(path.with_name(f"{path.name}.run.json").read_text())


def digests(path):
    return [(op["state"], op["detail"].get("digest"), op["detail"].get("pieces")) for op in record(path)["ops"]]


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_a_full_disk_costs_only_the_unfinished_pieces(cli, original, stopped, tmp_path, name):
    cli("quantize", original, "--bits", 5, "-o", clean := tmp_path / "clean" / name)
    command = ("quantize", original, "--bits", 5, "-o", out := tmp_path / name)
    calls = stopped(piece_writer, "write_at", 9, *command)
    assert not out.exists() and "carrying on" in cli(*command, "--memory", "64GB").stderr
    pieces = sum(op["detail"]["pieces"] for op in record(out)["ops"] if op["op"] == "EMIT")
    assert (record(out)["resumed_pieces"], len(calls)) == (8, pieces - 8)
    assert out.read_bytes() == clean.read_bytes() and digests(out) == digests(clean)
    assert sorted(path.name for path in tmp_path.glob("m.*")) == [name, f"{name}.run.json"]


@pytest.mark.parametrize(
    ("target", "owner", "name"), [("gguf", losses, "measure_parameter"), ("roll", Measurer, "_measure")]
)
def test_measurements_are_kept(cli, original, stopped, tmp_path, target, owner, name):
    command = ("plan", original, "--bits", 5, "--target", target, "-o")
    calls = stopped(owner, name, 6, *command, "plan.json", trouble=KeyboardInterrupt())
    cli(*command, "plan.json")
    resumed = len(calls)
    cli(*command, "clean.json")
    assert resumed == len(calls) - resumed - 5
    assert (tmp_path / "plan.json").read_bytes() == (tmp_path / "clean.json").read_bytes()


@pytest.mark.parametrize("damage", ["garbage", "gone", "torn journal", "flipped journal"])
def test_what_was_left_is_checked_before_it_is_trusted(cli, original, built, out, stopped, damage):
    clean = built(original, "--bits", 5)
    stopped(piece_writer, "write_at", 12, "quantize", original, "--bits", 5, "-o", out)
    partial, kept = files.partial_of(out), files.journal_path(out)
    match damage:
        case "garbage":
            partial.write_bytes(b"\1" * (len(clean) + 9))
        case "gone":
            partial.unlink()
        case "torn journal":
            kept.write_bytes(kept.read_bytes()[:-40])
        case "flipped journal":
            kept.write_bytes(kept.read_bytes().replace(b"e-0", b"e+0"))
    assert built(original, "--bits", 5) == clean


def test_a_changed_input_or_setting_starts_afresh_and_says_why(cli, model, out, stopped):
    command = ("quantize", model, "-o", out)
    stopped(piece_writer, "write_at", 9, *command, "--bits", 5)
    assert "because the budget changed" in cli(*command, "--bits", 6).stderr
    stopped(piece_writer, "write_at", 9, *command, "--bits", 5)
    assert "because --set changed" in cli(*command, "--bits", 5, "--set", "up_proj=Q8_0").stderr
    stopped(piece_writer, "write_at", 9, *command, "--bits", 5)
    before = (weights := model / "model.safetensors").stat()
    tiny.edit_weights(model, lambda tensors: tensors["model.embed_tokens.weight"].mul_(2))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "model.safetensors changed" in cli(*command, "--bits", 5).stderr
    assert "resumed_pieces" not in record(out)


def test_a_refused_command_loses_no_earlier_work(cli, original, out, stopped):
    command = ("quantize", original, "-o", out)
    stopped(piece_writer, "write_at", 9, *command, "--bits", 5)
    cli(*command, "--bits", 5, "--memory", "1MB", status=2)
    cli(*command, "--size", "1kB", status=2)
    cli(*command, "--bits", 5)
    assert record(out)["resumed_pieces"] == 8


def test_a_ladder_keeps_its_finished_files(cli, original, stopped, tmp_path):
    command = ("quantize", original, "--bits", 5, "--bits", 6, "-o", "m-{budget}.gguf")
    calls = stopped(piece_writer, "write_at", 21 + 4, *command)
    cli(*command)
    assert len(calls) == 21 - 3 and all(tensorroll.verify(tmp_path / f"m-{bits}.gguf").ok for bits in (5, 6))


@pytest.mark.parametrize(("nth", "lost"), [(9, False), (17, False), (18, False), (19, False), (22, False), (22, True)])
def test_calibration_carries_on_from_each_phase(cli, original, stopped, monkeypatch, tmp_path, nth, lost):
    """There are 16 steps of writing, 1 stage forward, 2 batches through the head and 4 stages back."""
    monkeypatch.setattr(calibrate, "LENGTH", 16)
    monkeypatch.setattr("tensorroll_cli.calibration.sweep.BATCH_TOKENS", 512)
    monkeypatch.setattr(progress, "_SECONDS", -1)
    monkeypatch.setattr(progress, "_SHARE", float("-inf"))
    cli("calibrate", original, "-o", "clean.stats", "--threads", 1)
    calls = stopped(progress.SavedSteps, "_save", nth, "calibrate", original, "-o", "m.stats")
    if lost:
        (tmp_path / "m.stats.journal.d/activations/inputs-0").write_bytes(b"")
    said = cli("calibrate", original, "-o", "m.stats", "--threads", 1).stderr
    assert (len(calls), "damaged" in said) == (23 if lost else 24 - nth, lost)
    assert (tmp_path / "m.stats").read_bytes() == (tmp_path / "clean.stats").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean.stats", "m.stats"]


@pytest.mark.parametrize(("owner", "name", "nth"), [(progress.SavedSteps, "append", 9), (piece_writer, "write_at", 9)])
def test_quantize_carries_on_with_its_calibration(cli, original, stopped, monkeypatch, tmp_path, owner, name, nth):
    monkeypatch.setattr(progress, "_SECONDS", -1)
    command = "quantize", original, "--bits", 5, "--calibrate", "--tokens", 64, "-o"
    cli(*command, clean := tmp_path / "clean/m.gguf", "--threads", 1)
    stopped(owner, name, nth, *command, "m.gguf")
    assert "Calibrating: carrying on" in cli(*command, "m.gguf", "--threads", 1).stderr
    assert (tmp_path / "m.gguf").read_bytes() == clean.read_bytes()
    assert sorted(path.name for path in tmp_path.glob("m.*")) == ["m.gguf", "m.gguf.run.json"]


def test_eval_keeps_its_scores_until_it_has_them_all(cli, original, stopped, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cli("quantize", original, "--type", "Q4_0", "--type", "Q8_0", "-o", "{budget}.gguf")
    command = "eval", "Q4_0.gguf", "Q8_0.gguf", "--against", original, "--text", families.write_text(tmp_path)
    clean = cli.json(*command, "--threads", 1)
    scored = stopped(TorchScorer, "score", 2, *command, trouble=KeyboardInterrupt())
    assert cli.json(*command, "--threads", 1) == clean
    assert len(scored) == 1 and not list(tmp_path.glob("cache/*/scores/*"))


@pytest.mark.parametrize("command", ["quantize --bits 5 -o m.gguf", "plan --bits 5 -o m.json", "calibrate -o m.stats"])
def test_a_limit_on_file_size_is_named_with_the_file(cli, original, command):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        said = cli(*command.split(), original, status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.search(rf"error: {command.split()[-1]}\S*: File too large; .*ulimit -f", said)


def test_free_space_is_checked_before_anything_is_measured(cli, original, out, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 9000}))
    monkeypatch.setattr(losses, "measure_parameter", None)
    assert "the disk has 9,000 free" in cli("quantize", original, "--bits", 5, "-o", out, status=1).stderr
    assert "the disk has 9,000 free" in cli("calibrate", original, "-o", "m.stats", status=1).stderr


def pieces_in(kept):
    return kept.read_bytes().count(b":[null,[[") if kept.exists() else 0


STUCK = """
import sys, threading
from tensorroll_cli.commands.app import main
from tensorroll_cli.execution import piece_writer
real, calls = piece_writer.write_at, []
def stuck(*arguments):
    calls.append(real(*arguments) if len(calls) < 8 else threading.Event().wait())
piece_writer.write_at = stuck
main()
"""


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_run_holds_its_output_until_it_is_killed(cli, original, built, out, ending, status):
    before, command = built(original), ["quantize", str(original), "--bits", "5", "-o", str(out), "--threads", "1"]
    with subprocess.Popen([sys.executable, "-c", STUCK, *command]) as child:
        try:
            wait_until(lambda: child.poll() is not None or pieces_in(files.journal_path(out)) >= 8)
            assert "another run" in cli(*command, status=2).stderr
            child.send_signal(ending)
            assert child.wait(HANG_SECONDS) == status, "it waits for no job"
        finally:
            child.kill()
    assert out.read_bytes() == before and tensorroll.verify(out).ok
    cli(*command)
    assert record(out)["resumed_pieces"] == 8 and tensorroll.verify(out).ok


def test_a_new_copy_of_the_same_weights_costs_only_the_scan(cli, original, model, out, stopped):
    stopped(piece_writer, "write_at", 9, *(command := ("quantize", model, "--bits", 5, "-o", out)))
    shutil.rmtree(model)
    shutil.copytree(original, model, copy_function=shutil.copy)
    said = cli(*command).stderr
    assert "Scanning: starting afresh" in said and "Measuring: carrying on" in said
    assert record(out)["resumed_pieces"] == 8


@pytest.mark.parametrize("name", ["out.gguf.partial/notes", "out.gguf.journal.d/notes", "out.gguf.journal"])
def test_what_is_not_ours_is_never_removed(cli, original, out, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("Dear diary")
    assert "did not leave it" in cli("quantize", original, "--bits", 5, "-o", out, status=2).stderr
    assert (tmp_path / name).read_text() == "Dear diary"


def test_an_input_in_the_unfinished_outputs_place_is_refused(cli, original, out):
    model = shutil.copytree(original, files.partial_of(out))
    files.journal_path(out).touch()
    assert "holds the input" in cli("quantize", model, "--bits", 5, "-o", out, status=2).stderr
    assert (model / "model.safetensors").exists()
