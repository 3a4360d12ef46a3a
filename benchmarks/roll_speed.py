"""`quantize` and `restore` of a roll container, whole process, beside another build of tensorroll in the same run."""

import argparse
import hashlib
import math
import os
import tempfile
import time
from pathlib import Path

import generated
import numpy as np
from peer import TENSORROLL, local_folder, timed

import tensorroll_cli as tensorroll
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.sources.tensor import widened
from tensorroll_cli.sources.windows import read_window

MODELS = ["openai/whisper-tiny", "openai-community/gpt2", "ibm-granite/granite-4.0-350m"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("peer", type=Path, help="the other build's `tensorroll` command")
parser.add_argument("models", nargs="*", default=MODELS)
parser.add_argument("--runs", type=int, default=3, help="the builds take turns, and each one's best counts")
arguments = parser.parse_args()


def weight_error(container: Path, folder: Path) -> float:
    """Relative squared error, averaged over the tensors by size."""
    found, errors, tensors = tensorroll.load(container), [], open_model(folder).tensors.values()
    for tensor in (one for one in tensors if one.numeric):
        values = widened(read_window(tensor, None))
        missed = np.square(found[tensor.name] - values).sum(dtype="f8")
        errors.append(values.size * missed / (np.square(values).sum(dtype="f8") or 1))
    return math.fsum(errors) / sum(math.prod(one.shape) for one in tensors)


def best_seconds(*commands: tuple[object, ...]) -> list[float]:
    return np.min([[timed(*command).seconds for command in commands] for _ in range(arguments.runs)], 0).tolist()


def copying_seconds(source: Path, target: Path) -> float:
    target.unlink(missing_ok=True)
    started, digest, buffer = time.perf_counter(), hashlib.sha256(), memoryview(bytearray(1 << 20))
    with source.open("rb", buffering=0) as reading, target.open("wb", buffering=0) as writing:
        while count := reading.readinto(buffer):
            digest.update(buffer[:count])
            writing.write(buffer[:count])
        os.fsync(writing.fileno())
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as name:
    theirs, ours, carrying, plain = (Path(name, f"{one}.safetensors") for one in ("a", "b", "c", "plain"))
    print("| Model | Seconds, peer / ours | Speed | Error, ours / its | Both, carrying files |\n" + "|---" * 5 + "|")
    for model in arguments.models:
        request = ("quantize", folder := local_folder(model), "--bits", 4.5, "-o")
        commands = (arguments.peer, *request, theirs), (TENSORROLL, *request, ours, "--carry", "off")
        peer, bare, full = best_seconds(*commands, (TENSORROLL, *request, carrying))
        errors = [weight_error(one, folder) for one in (theirs, ours, carrying)]
        cells = f"{peer:.1f} / {bare:.1f} | {peer / bare:.1f}x | {errors[1] / errors[0]:.3f}"
        print(f"| {model} | {cells} | {peer / full:.1f}x, {errors[2] / errors[0]:.3f} |", flush=True)

    large = generated.write_llama(Path(name, "model"), 2048, 6)
    timed(TENSORROLL, "quantize", large, "--bits", 4.5, "--carry", "off", "-o", ours)
    peer, own = best_seconds(*((command, "restore", ours, "-o", plain) for command in (arguments.peer, TENSORROLL)))
    floor = min(copying_seconds(plain, Path(name, "copy")) for _ in range(arguments.runs))
    print(
        f"\n`restore` of {plain.stat().st_size:,} bytes: the peer {peer:.2f} s, ours {own:.2f} s ({peer / own:.1f}x). "
        f"Copying and hashing them takes {floor:.2f} s, so ours has {floor / own:.0%} of that speed."
    )
