import errno
import json
import os
import shutil
import signal
import threading
from functools import cache
from pathlib import Path

import pytest
import tiny
from hypothesis import HealthCheck, settings
from outside import ROOT, SIMULATORS, missing, tool
from typer.testing import CliRunner
from waiting import HANG_SECONDS

from tensorroll_cli.backends import open_backend
from tensorroll_cli.backends.protocol import Settings
from tensorroll_cli.commands.app import app
from tensorroll_cli.runtime.journal import Journal

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Under nohup or &, SIGINT is ignored, and children would inherit that. With a handler here, they get the default.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["TENSORROLL_PROBE_SECONDS"] = str(HANG_SECONDS)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """An untied llama whose rows suit every format. Never edited."""
    folder = tmp_path_factory.mktemp("original") / "model"
    return tiny.write_model(folder, hidden_size=256, intermediate_size=512, tie_word_embeddings=False)


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def wait_for_journals():
    """A command does not wait long for its journal's last commit, which holds the output's lock until it is done."""
    for thread in threading.enumerate():
        if Journal.keep_committing.__name__ in thread.name:
            thread.join(HANG_SECONDS)


class Cli:
    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        wait_for_journals()
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli()


@pytest.fixture
def refused(cli, out):
    """Runs `quantize`, which must exit with 2 and write nothing, and gives its message."""

    def run(model, *arguments):
        result = cli("quantize", model, "-o", out, *(arguments or ("--bits", 6)), status=2)
        assert not list(out.parent.glob(f"{out.name}*"))
        return result.stderr

    return run


@pytest.fixture
def built(cli, out):
    """Runs `quantize` and gives the file's bytes."""

    def run(model, *arguments):
        cli("quantize", model, "-o", out, *(arguments or ("--type", "Q8_0")))
        return out.read_bytes()

    return run


@pytest.fixture
def installed(name, monkeypatch):
    """Lets a test, and the processes that it starts, find the toolchain of the back end `name`."""
    if not (folder := ROOT / ".tools/simulators").joinpath(SIMULATORS[name]).exists():
        missing(f"{SIMULATORS[name]} (run `make simulators`)")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.syspath_prepend(folder)


@cache
def _simulator(name, threads):
    return open_backend(name, Settings(threads=threads))


@pytest.fixture
def simulators(installed):
    return lambda name, threads=2: _simulator(name, threads)


FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def stopped(cli, monkeypatch):
    """Runs a command that fails at a function's nth call, and gives the arguments of the calls made from then on."""

    def run(owner, name, nth, *command, trouble=FULL):
        real, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(arguments)
            if len(calls) == nth:
                raise trouble
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)
        cli(*command, "--threads", 1, status=1 if trouble is FULL else 130)
        nth = 0
        calls.clear()
        return calls

    return run


@pytest.fixture
def llama_cpp_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(tool("llama-perplexity")).parent), prepend=os.pathsep)
