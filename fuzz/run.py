"""Fuzzes the parsers with atheris. Any input must give a value or an InputError, quickly and in little memory."""

import argparse
import gc
import logging
import os
import random
import re
import subprocess
import sys
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from types import FunctionType

from mutation import mutated

WORK = Path(__file__).resolve().parent.parent / "build/fuzz"
_BOUNDS = ("-timeout=20", "-rss_limit_mb=1024", "-max_len=32768", "-print_final_stats=1")


def fuzz(name: str, seconds: int) -> None:
    """Never returns. It goes on after an exception, and keeps one input for each place that raises one."""
    import atheris
    from targets import TARGETS

    from tensorroll_cli.runtime.errors import InputError

    # Function by function, as atheris's import hook gets no coverage from an editable install's loader.
    for found in gc.get_objects():
        if type(found) is FunctionType and "tensorroll_cli" in found.__code__.co_filename:
            atheris.instrument_func(found)
    function, seeds = TARGETS[name]
    (WORK / name / "corpus").mkdir(parents=True, exist_ok=True)
    os.chdir(WORK / name)
    for number, seed in enumerate(seeds):
        Path("corpus", f"seed{number}").write_bytes(seed)
    seen = set()

    def one(data: bytes) -> None:
        try:
            function(data)
        except InputError:
            pass
        except Exception as error:
            ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "tensorroll_cli" in frame.filename]
            place = "-".join([type(error).__name__, *(f"{Path(at.filename).stem}-{at.lineno}" for at in ours[-1:])])
            if place not in seen:
                seen.add(place)
                Path(place).write_bytes(data)
                traceback.print_exc()
                print(f"Failed: {place}: {ascii(str(error))[:120]}", file=sys.stderr, flush=True)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        if (chance := random.Random(seed)).randrange(8):
            with suppress(ValueError, RecursionError):
                return mutated(data, chance.choice(seeds), chance)[:most]
        return bytes(atheris.Mutate(data, most))

    logging.disable()
    warnings.simplefilter("ignore")
    atheris.Setup([sys.argv[0], "corpus", f"-max_total_time={seconds}", *_BOUNDS], one, custom_mutator=mutate)
    atheris.Fuzz()


def passes(name: str, seconds: int) -> bool:
    command = [sys.executable, __file__, "--inside", "--seconds", str(seconds), name]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    (log := WORK / f"{name}.log").write_text(done.stdout)
    failures = re.findall(r"^(?:Failed|SUMMARY): (.*)", done.stdout, re.MULTILINE)
    if done.returncode and not failures:
        failures = [f"exit status {done.returncode}"]
    runs = re.search(r"number_of_executed_units: (\d+)", done.stdout)
    print(f"{name}: {int(runs[1]) if runs else 0:,} executions" + f"; see {log}" * bool(failures), flush=True)
    for failure in failures:
        print(f"  {failure}", flush=True)
    return not failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="functions of targets.py; by default all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if asked.inside:
        fuzz(asked.names[0], asked.seconds)
    from targets import TARGETS

    if unknown := set(asked.names) - TARGETS.keys():
        parser.error(f"no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    WORK.mkdir(parents=True, exist_ok=True)
    sys.exit(sum(not passes(name, asked.seconds) for name in asked.names or TARGETS) > 0)
