"""Kills one command at random moments, and compares what it ends with against a clean run's bytes."""

import argparse
import filecmp
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from peer import TENSORROLL, local_folder, timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--name", default="m.gguf", help="of the output, which picks the target")
parser.add_argument("--kills", type=int, default=50)
parser.add_argument("--signal", choices=["KILL", "INT"], default="KILL")
parser.add_argument("flags", nargs="*", default=["--bits", "5"], help="for quantize, after --")
arguments = parser.parse_args()
chance = random.Random(0)
signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, children would otherwise ignore it.

with tempfile.TemporaryDirectory() as name:
    clean, out = Path(name, "clean", arguments.name), Path(name, arguments.name)
    command = [TENSORROLL, "quantize", local_folder(arguments.model), *arguments.flags, "--quiet", "-o"]
    whole, kept = timed(*command, clean).seconds, out.with_name(f"{out.name}.journal")
    lost, stopping, finished, spent = [], [], 0, 0.0
    while len(lost) < arguments.kills or kept.exists():
        started = time.time()
        child = subprocess.Popen([*command, out], stderr=subprocess.DEVNULL, start_new_session=True)
        try:
            assert child.wait(chance.uniform(0.3, 0.6 * whole) if len(lost) < arguments.kills else None) == 0
            finished += 1
            assert out.exists()
        except subprocess.TimeoutExpired:
            killed = time.time()
            os.killpg(child.pid, signal.Signals[f"SIG{arguments.signal}"])
            child.wait()
            stopping.append(time.time() - killed)
            lost.append(killed - max(started, min(kept.stat().st_mtime, killed) if kept.exists() else 0))
        spent += time.time() - started
        assert not out.exists() or filecmp.cmp(out, clean, shallow=False), "OUT is torn, or not a clean run's bytes"

print(f"A clean run takes {whole:.1f} s. {len(lost)} kills, {finished} runs to the end, each with its bytes.")
print(f"From the last commit, or the start, to the kill: {statistics.mean(lost):.2f} s, at most {max(lost):.2f} s.")
print(f"Time beyond that of clean runs, start-up included: {(spent - finished * whole) / len(lost):.2f} s a kill.")
print(f"From the signal to the exit: at most {max(stopping):.2f} s.")
