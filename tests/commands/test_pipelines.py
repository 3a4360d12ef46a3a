"""What scripts, shells and packagers rely on."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
import tarfile
import tomllib
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
import tiny
import typer
from outside import ROOT, call, tool

from tensorroll_cli.commands import completions
from tensorroll_cli.commands.app import app
from tensorroll_cli.formats import format_name

TINY = ROOT / "tests/fixtures/0.1/model"
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def on_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


def test_the_example_makefile(original):
    Path("text.txt").write_text(" ".join(tiny.CORPUS))
    settings = [f"MODEL={original}", "CALIBRATION_TEXT=text.txt", "EVAL_TEXT=text.txt", "MAX_KL=0.05"]

    def make(*more):
        command = [tool("make"), "-f", ROOT / "examples/Makefile", *settings, *more]
        return subprocess.run(command, capture_output=True, text=True)

    done, out = make("--keep-going", "BITS=3 12"), Path("out")
    assert done.returncode == 2 and "above --max-kl 0.05" in done.stderr, done.stderr
    assert done.stdout.count("tensorroll calibrate") == 1
    kept = {f"model-12{suffix}" for suffix in (".gguf", ".gguf.run.json", ".gguf.eval.json", ".html")}
    assert {path.name for path in out.glob("model-*")} == kept
    assert json.loads((out / "model-12.gguf.eval.json").read_text())["artifacts"][0]["kl"] <= 0.05
    assert 'class="unknown"' not in (out / "model-12.html").read_text()

    again = make("BITS=12")
    assert again.returncode == 0 and "tensorroll " not in again.stdout
    # Under a stricter gate, what passed before is gone as soon as it is to be judged again.
    stricter = make("BITS=12", "MAX_KL=0", "TENSORROLL=false")
    assert stricter.returncode == 2 and "calibrate" not in stricter.stdout and not list(out.glob("model-*"))


def on_a_terminal(*arguments, **environment):
    leader, follower = pty.openpty()
    shown, command = b"", ["tensorroll", *map(str, arguments)]
    with subprocess.Popen(command, stdout=follower, stderr=follower, env=os.environ | environment):
        os.close(follower)
        with suppress(OSError):  # Linux ends a terminal with an error.
            while more := os.read(leader, 1 << 16):
                shown += more
    os.close(leader)
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("quantize", TINY, "--type", "Q8_0", "-o", "m.gguf"), "bits a weight"),
        (("quantize", "--help"), "Examples:"),
        (("quantize", "--bitz"), "No such option"),
        (("inspect", "absent.json"), "error: absent.json"),
    ],
    ids=["run", "help", "usage", "error"],
)
def test_no_colour_and_no_bars(arguments, words):
    forcing = os.environ | {"FORCE_COLOR": "1"}
    piped = subprocess.run(["tensorroll", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=forcing)
    for shown in (on_a_terminal(*arguments, NO_COLOR="1"), piped.stdout.decode()):
        assert words in shown and shown.replace("\n", "").isprintable() and "Encoding" not in shown


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("qu", ["quantize"]),
        ("inspect --ht", ["--html"]),
        ("quantize --target ''", ["gguf", "roll", "compressed-tensors", "mlx"]),
        ("lower --backend cu", ["cuda", "cudaq"]),
        ("doctor --require q", ["qsharp"]),
        ("run --simulator s", ["sparse"]),
        ("plan --type IQ4", ["IQ4_XS", "IQ4_NL"]),
        ("plan --formats Q4_K,Q4", ["Q4_K,Q4_0", "Q4_K,Q4_1"]),
    ],
)
def test_what_is_completed(cli, monkeypatch, capsys, line, offered):
    monkeypatch.setenv("_TENSORROLL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"tensorroll {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    with pytest.raises(SystemExit):
        app([], prog_name="tensorroll")
    assert capsys.readouterr().out.split() == offered


def test_each_format_that_is_offered_exists():
    assert [format_name(name) for name in completions.formats()] == completions.formats()


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        (
            "bash",
            'eval "$(tensorroll --show-completion)"; COMP_WORDS=(tensorroll lower --backend qs); COMP_CWORD=3; '
            '_tensorroll_completion tensorroll; echo "${COMPREPLY[@]}"',
        ),
        (
            "zsh",  # Outside its line editor, zsh's own functions do not run.
            'compdef() { handler=$1 }; _arguments() { echo "$@" }; eval "$(tensorroll --show-completion)"; '
            "words=(tensorroll lower --backend qs); CURRENT=4; $handler",
        ),
        ("fish", "tensorroll --show-completion | source; complete -C 'tensorroll lower --backend qs'"),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_completion_in_a_shell(shell, script, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "qsharp" in call(shell, "-c", script)


@pytest.mark.parametrize("name", COMMANDS)
def test_examples_parse_and_are_in_the_help_and_the_man_page(cli, name):
    shown, page = cli(name, "--help").stdout, (ROOT / f"man/tensorroll-{name}.1").read_text()
    page = page.replace("\\-", "-").replace("\\(aq", "'")
    for example in import_module(f"tensorroll_cli.commands.{name.replace('-', '_')}").EXAMPLES:
        words = shlex.split(example)
        assert words[:2] == ["tensorroll", name] and example in shown and example in page
        COMMANDS[name].make_context(name, words[2:])
    flags = set(re.findall(r"--[a-z-]+", shown))
    assert flags == set(re.findall(r"--[a-z-]+", page))
    assert re.findall(r"\.B (\d+)\n", page.partition(".SH EXIT STATUS")[2]) == ["0", "1", "2", "3", "130"]


def test_no_build_is_tuned_to_its_host():
    files = [ROOT / name for name in ("CMakeLists.txt", "pyproject.toml", "Makefile")]
    for path in [*files, *ROOT.glob("build/cp3*/build.ninja")]:
        assert not re.search(r"-m(arch|cpu|tune)=native|-xHost", path.read_text()), path


def test_remedies_install_what_exists():
    """The project is not on PyPI, so its extras are installed from a clone."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tensorroll_cli/**/*.py")]
    text = "\n".join(path.read_text() for path in files)
    assert not re.search(r"pip install (-\S+ )*['\"]?tensorroll\b(?!\S* @ )", text)
    assert set() < {name for names in re.findall(r"'\.\[([\w,]+)\]'", text) for name in names.split(",")} <= set(extras)


def test_the_sdist_has_the_sources_and_nothing_else(tmp_path):
    hook = "import sys, scikit_build_core.build as build; build.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", hook, tmp_path], cwd=ROOT, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    patterns = "cpu/*.* kernels/*.h cuda/*.cu* cudaq/*.py qsharp/src/*.qs man/*.1 schemas/*.json tests/fixtures/*/*.*"
    needed = {path.relative_to(ROOT).as_posix() for pattern in patterns.split() for path in ROOT.glob(pattern)}
    assert needed | {"CMakeLists.txt", "README.md", "tensorroll_cli/commands/report/style.css"} <= names
    assert not [name for name in names if re.search(r"^(build|dist|\.venv|\.tools)/|_cache/|__pycache__|\.so$", name)]
