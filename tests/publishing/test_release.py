"""`release`: the folder, its card, and running it again."""

import getpass
import html
import json
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import families
import outside
import pytest
import tiny
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tensorroll_cli.api import quantize
from tensorroll_cli.calibration import scores
from tensorroll_cli.calibration.calibrate import Calibration
from tensorroll_cli.calibration.evaluation import TorchScorer
from tensorroll_cli.sources import scan

COMMIT = "0123456789" * 4
NAME = "Tiny-1M-Chat"


@pytest.fixture(autouse=True)
def short_evaluation(monkeypatch):
    monkeypatch.setattr("tensorroll_cli.calibration.evaluation.default_text", lambda: scores.default_text(1500))


@pytest.fixture
def source(model, tmp_path):
    """As it lies in the Hub's cache."""
    (model / "README.md").write_text("---\nlicense: mit\nlanguage: no\npipeline_tag: text-generation\n---\n")
    (model / "LICENSE").write_text("Terms")
    (snapshots := tmp_path / f"models--some--{NAME}/snapshots").mkdir(parents=True)
    return model.rename(snapshots / COMMIT)


@pytest.fixture
def release(cli, source, tmp_path):
    text = families.write_text(tmp_path)
    return lambda *more, **status: cli("release", source, "-o", "out", "--text", text, *more, **status)


def stamps():
    return {path.name: path.stat().st_mtime_ns for path in Path("out").glob("*.gguf")}


def rendered():
    return MarkdownIt("commonmark").enable("table").render(ModelCard.load("out/README.md").text)


def test_the_usual_release(cli, release, source, tmp_path):
    rows = json.loads(release("--json").stdout)["rows"]
    labels = {"IQ2_M": 29, "Q2_K": 10, "Q3_K_M": 12, "IQ4_XS": 30, "Q4_K_M": 15, "Q5_K_M": 17, "Q6_K": 18, "Q8_0": 7}
    names = [f"{NAME}-{label}.gguf" for label in labels]
    others = {"README.md", "SHA256SUMS", "kl.svg", "release.json", "LICENSE"}
    assert {path.name for path in Path("out").iterdir()} == {*names, *others}
    assert [outside.metadata(f"out/{name}")["general.file_type"] for name in names] == list(labels.values())
    assert subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd="out", text=True).count("OK") == 8
    data = ModelCard.load("out/README.md").data
    assert (data.base_model, data.base_model_relation) == (f"some/{NAME}", "quantized")
    assert (data.license, data.language) == ("mit", ["no"])
    (score,) = cli.json("eval", f"out/{names[4]}", "--against", source)["artifacts"]
    assert rows[4]["score"]["kl"] == pytest.approx(score["kl"])
    page = rendered()
    assert f"{score['kl']:.4f}</td>" in page
    assert all(f'<a href="./{name}">{name}</a>' in page for name in names)
    assert len(ElementTree.parse("out/kl.svg").findall("{*}circle")) == 8
    for path in Path("out").iterdir():
        assert str(tmp_path).encode() not in path.read_bytes()
        assert path.suffix == ".gguf" or getpass.getuser() not in path.read_text()
    cli("verify", f"out/{names[0]}")


def test_adding_a_size_redoes_nothing(release, monkeypatch):
    release("--preset", "Q8_0")
    before = stamps()
    monkeypatch.delattr(Calibration, "write")
    release("--preset", "Q8_0", "--bits", 6.7)
    added, page = f"{NAME}-6.7bpw-Q6_K.gguf", rendered()
    assert stamps() == before | {added: stamps()[added]}
    assert f"{NAME}-Q8_0.gguf" in page
    assert "--bits 6.7 --preset Q8_0 --target gguf --text text.txt" in page
    Path("out", added).unlink()
    release("--preset", "Q8_0")
    assert stamps() == before
    assert added not in rendered() + Path("out/SHA256SUMS").read_text()


def test_it_resumes(release, source, stopped, tmp_path, monkeypatch):
    budgets = "--preset", "Q4_0", "--preset", "Q8_0"
    stopped(quantize, "run_plan", 2, "release", source, "-o", "out", "--text", tmp_path / "text.txt", *budgets)
    (finished,) = (path.stat().st_mtime_ns for path in Path("out.work").rglob("Q4_0.gguf"))
    monkeypatch.delattr(Calibration, "write")
    release(*budgets)
    assert stamps()[f"{NAME}-Q4_0.gguf"] == finished
    assert len(stamps()) == 2


def test_what_a_user_changed_is_never_lost(release):
    release("--preset", "Q8_0")
    card = Path("out/README.md")
    card.write_text(edited := card.read_text().replace("Quantized", "My quantized"))
    assert "has been edited" in release("--preset", "Q4_0").stderr
    assert card.read_text() == edited
    assert "Q4_0.gguf" in Path("out.work/README.md").read_text()
    assert "--pad differed" in release("--preset", "Q5_0", "--pad", "off", status=2).stderr
    (foreign := Path(f"out/{NAME}-Q5_0.gguf")).write_text("mine")
    assert "did not write it" in release("--preset", "Q5_0", status=2).stderr
    assert foreign.read_text() == "mine"
    foreign.replace(f"out/{NAME}-Q4_0.gguf")
    assert "has changed" in release("--preset", "Q4_0", status=2).stderr
    release("--preset", "Q4_0", "--force")
    subprocess.run(["sha256sum", "-c", "--quiet", "SHA256SUMS"], cwd="out", check=True)
    assert card.read_text() == edited
    for name in ("SHA256SUMS", "kl.svg"):
        Path("out", name).write_text(Path("out", name).read_text() + "mine\n")
        assert f"{name}: tensorroll did not write it" in release("--preset", "Q4_0", status=2).stderr
        release("--preset", "Q4_0", "--force")
    release("--preset", "Q5_0", "--pad", "off", "--force")
    assert list(stamps()) == [f"{NAME}-Q5_0.gguf"]


def test_a_stop_while_scoring_keeps_the_scores(release, source, stopped, tmp_path):
    budgets = "--preset", "Q4_0", "--preset", "Q8_0"
    command = "release", source, "-o", "out", "--text", tmp_path / "text.txt", *budgets
    scored = stopped(TorchScorer, "score", 2, *command, trouble=KeyboardInterrupt())
    (abandoned := Path("out/.tensorroll-abcd_123")).mkdir()
    (abandoned / "logits").write_text("of an eval that was killed")
    release(*budgets)
    assert [artifact.path.name for _, artifact, _ in scored] == [f"{NAME}-Q8_0.gguf"]
    assert not list(Path("out").glob(".*"))


def test_work_on_another_text_is_removed_and_that_is_said(cli, release, source, stopped, tmp_path):
    (other := tmp_path / "other.txt").write_text("Another text, and a longer one than it has to be. " * 50)
    stopped(quantize, "run_plan", 1, "release", source, "-o", "out", "--text", other, "--preset", "Q8_0")
    (earlier,) = Path("out.work").glob("*/model.stats")
    assert f"{earlier.parent.name} is removed" in release("--preset", "Q8_0").stderr
    assert not earlier.parent.exists()


def test_memory_and_disk_are_checked_before_any_weight_is_read(release, monkeypatch):
    monkeypatch.setattr(scan, "_SCANNING", None)
    assert "give at least --memory" in release("--memory", "10MB", status=2).stderr
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=5_000_000))
    assert "the disk has 5,000,000 free" in release(status=1).stderr
    assert not list(Path().glob("out*"))


def test_the_cards_command_runs_for_a_model_that_is_named_like_a_flag(cli, model, tmp_path):
    (model / "README.md").write_text("---\nlicense: null\n---\n")
    cli(
        "release",
        model.rename("-dash").absolute(),
        "-o",
        "out",
        "--preset",
        "Q8_0",
        "--text",
        families.write_text(tmp_path),
    )
    assert "null" not in Path("out/README.md").read_text()
    _, *command = shlex.split(html.unescape(rendered().split('"language-sh">')[-1].split("</code>")[0]))
    cli(*command)
    assert Path(command[3], "SHA256SUMS").read_text() == Path("out/SHA256SUMS").read_text()


def test_compared_files_and_hostile_text(cli, release, source):
    hostile = "a|b <img src=x> [c](d) *e* `f` $g$ _h_"
    (source / "README.md").write_text(
        f"---\nlicense: other\nlicense_name: {json.dumps(hostile + chr(10) + '---')}\n---"
    )
    cli("quantize", source, "--type", "Q4_0", "-o", theirs := f"{hostile}.gguf")
    assert "not a file" in release("--compare", "absent.gguf", status=2).stderr
    release("--preset", "Q8_0", "--metadata", "note=``` x")
    release("--compare", Path(theirs).absolute(), "--metadata", "note=``` x")
    assert len(stamps()) == 1
    page = rendered()
    assert f"<em>{html.escape(theirs)}</em>" in page
    assert page.count("<img") == 1
    command = shlex.split(html.unescape(page.split('"language-sh">')[-1].split("</code>")[0]))
    assert command[-8:] == ["--preset", "Q8_0", "--target", "gguf", "--metadata", "note=``` x", "--text", "text.txt"]
    assert ModelCard.load("out/README.md").data.license_name == f"{hostile}\n---"
    assert len(ElementTree.parse("out/kl.svg").findall("{*}rect")) == 2


def test_split_files_run(release):
    release("--preset", "Q8_0", "--split-size", "600kB")
    first, *others = sorted(Path("out").glob("*.gguf"))
    assert first.name == f"{NAME}-Q8_0-00001-of-{len(others) + 1:05}.gguf"
    assert len(outside.llama_logits(shutil.copytree("out", "copy") / Path(first.name), "the fox")) == tiny.VOCABULARY
    assert f"{NAME}-Q8_0-*-of-" in rendered()


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("--target compressed-tensors", ["INT4", "INT8"]),
        ("--target mlx --bits 4.5", ["4.5bpw"]),
        ("--target roll --type INT4", ["INT4.safetensors"]),
    ],
)
def test_other_targets(cli, release, source, arguments, names):
    tiny.edit_json(source / "tokenizer_config.json", name_or_path="/home/someone/model")
    rows = json.loads(release(*arguments.split(), "--json").stdout)["rows"]
    assert [row["name"] for row in rows] == [f"{NAME}-{name}" for name in names]
    assert all(0 < row["score"]["kl"] < 1 for row in rows)
    subprocess.run(["sha256sum", "-c", "--quiet", "SHA256SUMS"], cwd="out", check=True)
    cli("verify", f"out/{rows[0]['name']}")
    assert not any("someone" in path.read_text() for path in Path("out").rglob("*.json"))


def test_each_context_has_its_memory_and_its_command(release):
    for size, context in (("9MB", 64), ("12MB", 1024)):
        rows = json.loads(release("--fit", size, "--context", context, "--json").stdout)["rows"]
    assert {row["overhead"]["context"] for row in rows} == {64, 1024}
    assert "--fit 9MB --context 64 --target" in rendered()
    assert "--fit 12MB --context 1024 --target" in rendered()


def test_a_gguf_source_keeps_its_card_and_a_padded_file_is_named(cli, tmp_path, llama_cpp_on_path):
    odd = tiny.write_model(tmp_path / "Odd-1M-Q8_0", hidden_size=256, intermediate_size=480)
    (odd / "README.md").write_text("---\nlicense: mit\nlanguage: de\nbase_model: some/base\n---\n")
    cli("release", odd, "-o", "out", "--bits", 3, "--text", families.write_text(tmp_path))
    assert "In 3bpw, the feed-forward layers are padded" in rendered()
    cli("quantize", odd, "--type", "F16", "-o", "source.gguf")
    cli("release", "source.gguf", "-o", "second", "--preset", "Q4_0")
    data = ModelCard.load("second/README.md").data
    assert (data.license, data.language, data.base_model) == ("mit", ["de"], "some/base")
    assert Path("second/Odd-1M-Q4_0.gguf").exists()


def test_what_is_refused_before_any_work(cli, release, source, tmp_path):
    cli("quantize", tiny.write_model(tmp_path / "other"), "--type", "Q8_0", "-o", "other.gguf")
    assert "a file of this model" in release("--compare", "other.gguf", status=2).stderr
    assert "one name" in release("--type", "q4_0", "--preset", "Q4_0", status=2).stderr
    assert not Path("out").exists()
    assert "name a folder" in cli("release", source, "-o", "m.gguf", status=2).stderr
    assert "holds the input" in cli("release", source, "-o", source, status=2).stderr


def test_what_would_stop_the_last_step_is_refused_before_calibrating(release, source, monkeypatch):
    monkeypatch.setattr(Calibration, "write", lambda *arguments: pytest.fail("it calibrated"))
    Path("out").mkdir()
    Path(f"out/{NAME}-Q8_0.gguf").write_text("another tool's")
    assert "did not write it" in release("--type", "Q8_0", status=2).stderr
    (source / "LICENSE").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "LICENSE: it is a Git LFS pointer" in release("--type", "Q4_0", status=2).stderr


def test_force_leaves_no_other_weights_in_a_size_and_no_earlier_licence(release, source):
    flags = ["--target", "mlx", "--type", "8bit", "--tokens", "256"]
    shard = Path(f"out/{NAME}-8BIT/model-00001-of-00002.safetensors")
    shard.parent.mkdir(parents=True)
    shard.write_text("another tool's")
    assert str(shard) in release(*flags, status=2).stderr
    release(*flags, "--force")
    assert [path.name for path in shard.parent.glob("*.safetensors")] == ["model.safetensors"]
    (source / "LICENSE").write_text("Other terms")
    release(*flags, "--force")
    assert Path("out/LICENSE").read_text() == "Other terms"


def test_a_container_s_card_has_code_that_runs_it(release, monkeypatch, capsys):
    release("--target", "roll", "--type", "TCQ4")
    card = Path("out/README.md").read_text()
    assert f"\ntensorroll serve {NAME}-TCQ4.safetensors\n" in card
    with monkeypatch.context() as patch:
        patch.chdir("out")
        exec(card.split("```python\n")[1].split("```")[0], {})
    assert "Once upon a time" in capsys.readouterr().out
    release("--target", "roll", "--type", "TCQ4", "--carry", "off", "--force")
    card = Path("out/README.md").read_text()
    assert "tensorroll restore" in card and "tensorroll serve" not in card and "load_model" not in card
