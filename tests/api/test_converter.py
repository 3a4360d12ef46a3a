"""--converter, with a stand-in for llama.cpp's script. tests/models runs the real one."""

import pytest
import tiny
from outside import formats

from tensorroll_cli.calibration import calibrate
from tensorroll_cli.execution import piece_writer

SCRIPT = """
import pathlib, shutil, sys
here = pathlib.Path(__file__).parent
print(*sys.argv[1:], file=(here / "calls").open("a"))
shutil.copy(here / "ready.gguf", sys.argv[sys.argv.index("--outfile") + 1])
"""


@pytest.fixture
def foreign(cli, tmp_path, monkeypatch):
    """ERNIE has Llama's tensors, so that the stand-in's file can be written as Llama's."""
    monkeypatch.setattr(calibrate, "LENGTH", 16)
    monkeypatch.delenv("TENSORROLL_CONVERTER", raising=False)
    folder = tiny.write_model(tmp_path / "a model", head_dim=16)
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/convert_hf_to_gguf.py").write_text(SCRIPT)
    cli("quantize", folder, "--type", "F32", "-o", "llama.cpp/ready.gguf")
    tiny.edit_json(folder / "config.json", model_type="ernie4_5", architectures=["Ernie4_5ForCausalLM"])
    return folder


def calls(tmp_path):
    return (tmp_path / "llama.cpp/calls").read_text().splitlines()


def test_without_it_the_refusal_gives_the_commands(foreign, refused):
    said = " ".join(refused(foreign).split())
    assert "--converter llama.cpp/convert_hf_to_gguf.py" in said and f"'{foreign}' --outfile model.gguf" in said
    assert "no such converter" in refused(foreign, "--bits", 6, "--converter", "nowhere.py")


@pytest.mark.usefixtures("llama_cpp_on_path")
def test_one_command_converts_calibrates_and_resumes(cli, foreign, out, stopped, tmp_path, monkeypatch):
    command = ("quantize", foreign, "--bits", 6.5, "--calibrate", "--converter", "llama.cpp", "-o", out)
    stopped(piece_writer, "write_at", 3, *command)
    assert "nothing for" not in cli(*command).stderr and len(calls(tmp_path)) == 1
    assert "--outtype f32" in calls(tmp_path)[0] and len(set(formats(out).values())) > 2
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out.gguf", "out.gguf.run.json"]
    assert cli.json("verify", out)["ok"]

    monkeypatch.setenv("TENSORROLL_CONVERTER", "llama.cpp/convert_hf_to_gguf.py")
    found = cli.json("eval", out, "llama.cpp/ready.gguf", "--against", foreign)
    assert found["runtime"] == "llama-perplexity" and found["artifacts"][1]["kl"] < 1e-4 < found["artifacts"][0]["kl"]
    assert not list(tmp_path.glob(".tensorroll-*"))


def test_a_plan_keeps_the_converted_file_for_its_run(cli, foreign, built, tmp_path):
    cli("plan", foreign, "--bits", 7, "--converter", "llama.cpp", "-o", "plan.json")
    cli("run", "plan.json", "-o", "staged.gguf")
    assert (tmp_path / "staged.gguf").read_bytes() == built(foreign, "--bits", 7, "--converter", "llama.cpp")


def test_its_own_error_is_shown(cli, foreign, out, tmp_path):
    (tmp_path / "broken.py").write_text("raise KeyError('[bold]rope_theta')")
    said = cli("quantize", foreign, "--bits", 6, "--converter", "broken.py", "-o", out, status=1).stderr
    assert "KeyError: '[bold]rope_theta'" in said and not out.exists()


def test_a_container_needs_no_converter(cli, foreign):
    cli("quantize", foreign, "--bits", 6, "--calibrate", "-o", "m.safetensors")
    cli("quantize", foreign, "--bits", 6, "-o", "plain.safetensors")
    calibrated, plain = cli.json("eval", "m.safetensors", "plain.safetensors", "--against", foreign)["artifacts"]
    assert 0 < calibrated["kl"] < 0.9 * plain["kl"]
