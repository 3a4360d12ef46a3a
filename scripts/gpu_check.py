"""Sets up, tests and times the cuda back end within ten minutes, the most telling steps first.

The report is written line by line, so whatever was reached is kept. This script itself needs only the standard library.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Timer

from gpu_kit import KIT, ROOT, TOOLS

VENV = ROOT / ".tools/gpu-venv"
SUITE = "-P -m pytest -v --maxfail=3 --noconftest -p no:cacheprovider --tb=short tests/backends/test_backends.py -k"
FIRST = "Q4_K or ragged"
STEPS = [
    # A title, its most seconds, its command, and what makes that short enough to rehearse.
    (
        "Q4_K, with and without feedback",
        60,
        f"{SUITE} 'cuda and not cudaq and ({FIRST})'",
        "-k 'cuda and ragged_tiles'",
    ),
    ("Kernels", 60, "benchmarks/gpu_kernels.py", "--side 512 --launches 1 --formats Q4_K"),
    ("An 8B-shaped model with feedback", 110, "benchmarks/gpu_feedback.py", "--width 256 --layers 1 --rows 2"),
    ("File to file", 120, "benchmarks/file_to_file.py", "--width 64 --layers 1 --runs 1 --type F16"),
    ("The other kernels compile", 60, "scripts/compile_kernels.py", "--formats Q4_K"),
    ("The rest of the suite", 120, f"{SUITE} 'cuda and not cudaq and not ({FIRST})'", "-k 'cuda and dense_products'"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("report", type=Path)
parser.add_argument("--seconds", type=float, default=570, help="for everything")
parser.add_argument("--installed", action="store_true", help="skip the set-up, and use this interpreter")
parser.add_argument("--rehearse", metavar="PREFIX", help="take small sizes, and start each check with these words")
arguments = parser.parse_args()
DEADLINE = time.monotonic() + arguments.seconds
PYTHON = sys.executable if arguments.installed else str(VENV / "bin/python")
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(KIT)} if KIT.exists() else {}
ENVIRONMENT = os.environ | OFFLINE | {"REQUIRE_CUDA": "1", "PYTHONUNBUFFERED": "1"}


def say(text: str) -> None:
    with arguments.report.open("a") as file:
        file.write(text)
    print(text, end="", flush=True)


def _kill(child: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def ran(command: list[str], seconds: float) -> int:
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, start_new_session=True, **output) as child:
        (timer := Timer(seconds, _kill, [child])).start()
        try:
            for line in child.stdout:
                say(f"    {line}")
            return child.wait()
        finally:
            timer.cancel()
            _kill(child)


def step(title: str, seconds: float, *commands: list[str]) -> bool:
    """The commands run side by side."""
    say(f"## {title}\n\n")
    if (seconds := min(seconds, DEADLINE - (started := time.monotonic()))) <= 0:
        say("NOT RUN: no time was left.\n\n")
        return False
    with ThreadPoolExecutor() as pool:
        status = max(pool.map(lambda command: ran(command, seconds), commands), key=abs)
    outcome = "STOPPED at its limit" if time.monotonic() >= started + seconds else f"FAILED with status {status}"
    say(f"\n{outcome if status else 'Done'} after {time.monotonic() - started:.0f} s.\n\n")
    return not status


def set_up() -> bool:
    """It sees this interpreter's packages, even where those lie in a venv themselves."""
    venv.create(VENV, symlinks=True)
    own = Path(sysconfig.get_path("purelib", "venv", {"base": VENV}))
    theirs = [path for path in sys.path if path.endswith("-packages")]
    (own / "host.pth").write_text("\n".join([str(VENV / "pycuda"), *theirs]))
    ENVIRONMENT["PATH"] = os.pathsep.join([str(VENV / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    install = [PYTHON, "-m", "pip", "install", "-q"]
    builds = [[*install, "--no-build-isolation", "."]]
    if subprocess.run([PYTHON, "-c", "import pycuda"], capture_output=True).returncode:
        builds.append([PYTHON, "scripts/build_pycuda.py", str(VENV / "pycuda")])
    tools = [*install, *TOOLS, *["nvidia-cuda-nvrtc"] * (not OFFLINE)]
    return step("Tools", 120, tools) and step("Building", arguments.seconds, *builds)


def check(title: str, seconds: float, command: str, small: str = "") -> bool:
    if arguments.rehearse is None:
        return step(title, seconds, [PYTHON, *shlex.split(command)])
    return step(title, seconds, [*shlex.split(arguments.rehearse), PYTHON, *shlex.split(f"{command} {small}")])


arguments.report.write_text("")
say("# GPU check\n\n" if arguments.rehearse is None else "# A rehearsal of the GPU check: no figure means anything\n\n")
if not (arguments.installed or set_up()):
    sys.exit(2)
if not check("doctor", 60, "-P -m tensorroll_cli doctor --require cuda"):
    sys.exit(3)
sys.exit(sum(not check(*one) for one in STEPS) > 0)
