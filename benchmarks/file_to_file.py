"""A 2 GB checkpoint to a Q4_K file, whole process, against only reading the one and writing as many bytes."""

import argparse
import filecmp
import os
import tempfile
import time
from pathlib import Path

import generated
from peer import TENSORROLL, timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backends", nargs="+", default=["cpu", "cuda"])
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--layers", type=int, default=14)
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--type", default="Q4_K")
arguments = parser.parse_args()


def copying_seconds(source: Path, target: Path, size: int) -> float:
    started, buffer = time.perf_counter(), memoryview(bytearray(1 << 23))
    with source.open("rb", buffering=0) as reading, target.open("wb") as writing:
        while reading.readinto(buffer):
            size -= writing.write(buffer[:size])
        writing.flush()
        os.fsync(writing.fileno())
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as name:
    model = generated.write_llama(Path(name, "model"), arguments.width, arguments.layers)
    source, outputs = model / "model.safetensors", [Path(name, f"{backend}.gguf") for backend in arguments.backends]
    print(f"{source.stat().st_size:,} bytes of F16, in the page cache; the best of {arguments.runs} runs\n")
    print("| Back end | Seconds | Peak MB | Only reading and writing | Share of that speed |\n|---|---|---|---|---|")
    for backend, output in zip(arguments.backends, outputs, strict=True):
        command = (TENSORROLL, "quantize", model, "--type", arguments.type, "--backend", backend, "-o", output)
        cost = min((timed(*command) for _ in range(arguments.runs)), key=lambda cost: cost.seconds)
        assert filecmp.cmp(output, outputs[0], shallow=False), f"{backend} wrote other bytes"
        floor = min(copying_seconds(source, Path(name, "copy"), output.stat().st_size) for _ in range(arguments.runs))
        figures = f"{cost.seconds:.2f} | {cost.peak_bytes / 1e6:.0f} | {floor:.2f} | {floor / cost.seconds:.0%}"
        print(f"| {backend} | {figures} |", flush=True)
