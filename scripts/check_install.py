"""Installs tensorroll into an empty environment outside the checkout, and uses it there.

wheel: built here, from the objects that `make` compiled for .venv. sdist: compiled afresh from the archive.
git: compiled afresh from the last commit.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "tests/fixtures/0.1/model"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(folder: Path, *command: str | Path) -> str:
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))}: exit status {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def wheel(folder: Path) -> str:
    compiled = "--no-build-isolation", "--config-settings", "build-dir=.venv/build"
    call(ROOT, *PIP, "wheel", "--no-deps", *compiled, "--wheel-dir", folder, ".")
    return str(next(folder.glob("*.whl")))


def sdist(folder: Path) -> str:
    hook = "import sys, scikit_build_core.build as build; build.build_sdist(sys.argv[1])"
    call(ROOT, sys.executable, "-c", hook, folder)
    return str(next(folder.glob("*.tar.gz")))


def git(folder: Path) -> str:
    return f"git+{ROOT.as_uri()}@{call(ROOT, 'git', 'rev-parse', 'HEAD').strip()}"


WAYS: dict[str, Callable[[Path], str]] = {"wheel": wheel, "sdist": sdist, "git": git}


def use(prefix: Path, folder: Path) -> list[str]:
    """Gives the back ends that it lowered for."""

    def tensorroll(command: str) -> str:
        return call(folder, prefix / "bin/tensorroll", *command.split())

    shutil.copytree(MODEL, folder / "model")
    tensorroll("quantize model --type Q8_0 -o model.gguf")
    tensorroll("verify model.gguf")
    tensorroll("inspect model.gguf --html report.html")
    tensorroll("plan model --target roll --type INT4 --quantum-policy force -o plan.json")
    tensorroll("build-ir plan.json -o ir.json")
    backends = [one["name"] for one in json.loads(tensorroll("doctor --json"))["backends"]]
    for backend in backends:
        sources = json.loads(tensorroll(f"lower ir.json --backend {backend} -o {backend} --json"))["sources"]
        if backend != "cpu" and not (sources and all((folder / backend / name).stat().st_size for name in sources)):
            sys.exit(f"`lower --backend {backend}` wrote no kernel sources, or empty ones")
    tensorroll("run cpu -o model.roll.safetensors")

    for place, pattern in (("share/man/man1", "man/*.1"), ("share/tensorroll/schemas", "schemas/*.json")):
        if lacking := [path.name for path in ROOT.glob(pattern) if not (prefix / place / path.name).is_file()]:
            sys.exit(f"{place} lacks {', '.join(lacking)}; see the `install` rules of CMakeLists.txt")
    return backends


def check(way: str) -> None:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix=f"tensorroll-{way}-") as name:
        folder, prefix = Path(name), Path(name, "venv")
        venv.create(prefix, symlinks=True)
        call(folder, *PIP, "--python", prefix / "bin/python", "install", "--no-compile", WAYS[way](folder))
        backends = use(prefix, folder)
    print(f"{way}: installed, quantized, and lowered for {', '.join(backends)} ({time.perf_counter() - started:.0f} s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="+", choices=WAYS)
    ENVIRONMENT.pop("PYTHONDONTWRITEBYTECODE", None)  # Each command would compile NumPy's modules again.
    for one in parser.parse_args().ways:
        check(one)
