import json
import os
import pty
import runpy
import subprocess
import sys
from dataclasses import replace

from outside import ROOT

from tensorroll_cli import __version__
from tensorroll_cli.backends.cpu import CpuBackend


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tensorroll_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "quantize" in done.stdout and not any(name in done.stderr for name in ("numpy", "pydantic", "rich."))


def test_help_groups_the_flags(cli):
    text = cli("quantize", "--help").stdout
    flags = {"Budget": "--size", "Quality": "--calibrate", "Output": "--output", "Host": "--threads", "Roll": "--shots"}
    panels = {panel.split()[0].rstrip(":"): panel for panel in text.split("\n\n")}
    assert all(flag in panels[title] for title, flag in flags.items())


def test_inspect_starts_with_its_summary(cli, built, model, out):
    size = len(built(model))
    assert f"({size:,} bytes)" in cli("inspect", out.name).stdout.splitlines()[0]


def test_version(cli):
    assert cli("--version").stdout == f"tensorroll {__version__}\n"


def test_the_man_pages_are_current():
    pages = runpy.run_path(ROOT / "man/generate.py")["pages"]()
    assert pages == {path.name: path.read_text() for path in (ROOT / "man").glob("*.1")}, "run `make man`"


def test_every_command_can_print_json_or_nothing(cli, model, out):
    commands = [
        ("plan", model, "--bits", 5, "-o", "plan.json"),
        ("build-ir", "plan.json", "-o", "ir.json"),
        ("lower", "ir.json", "-o", "program"),
        ("run", "program", "-o", out),
        ("quantize", model, "--bits", 5, "-o", out),
        ("verify", out),
        ("doctor",),
        *(("inspect", path) for path in (model, "plan.json", "ir.json", "program", out, f"{out}.run.json")),
    ]
    for command in commands:
        assert cli(*command).stdout and cli.json(*command) and not cli(*command, "--quiet").output


def test_a_terminal_gets_progress_bars(model, out):
    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "tensorroll_cli", "quantize", model, "--bits", "5", "-o", out]
    summary = subprocess.check_output(command, stderr=follower, text=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(leader, 1 << 16).decode(errors="replace")
    assert "Encoding" in shown and "kB" in shown and "bits a weight" in summary


def test_doctor(cli, tmp_path):
    report = cli.json("doctor", "--require", "cpu", "-o", "report.json")
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["backends"][0]["ok"] and report["cores"] >= 1 and "plain" in report["instruction_sets"]
    assert "did you mean cpu" in cli("doctor", "--require", "cpus", status=2).stderr


def test_doctor_notices_wrong_bytes(cli, monkeypatch):
    encode = CpuBackend.encode

    def wrong(self, *arguments):
        encoded = encode(self, *arguments)
        return replace(encoded, blocks=encoded.blocks ^ 2)

    monkeypatch.setattr(CpuBackend, "encode", wrong)
    assert "blocks are wrong" in cli("doctor", "--require", "cpu", status=3).stderr


def test_a_usage_error_is_json_too():
    done = subprocess.run([sys.executable, "-m", "tensorroll_cli", "quantize", "--json"], capture_output=True)
    assert done.returncode == json.loads(done.stdout)["exit_status"] == 2
