"""The circuit on a real tensor: error and time of the butterfly and each simulator, beside rounding and a bare loop."""

import argparse
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "QDK_PYTHON_TELEMETRY": "none"}

import numpy as np
import qdk
from qdk import qsharp

import cudaq
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.backends import open_backend
from tensorroll_cli.backends.protocol import SOURCES, Settings
from tensorroll_cli.formats.forms import Leaf
from tensorroll_cli.formats.forms.encoder import FormEncoder
from tensorroll_cli.formats.kernels import Gates
from tensorroll_cli.sources.tensor import widened

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="openai-community/gpt2")
parser.add_argument("--tensor", default="h.5.mlp.c_proj.weight")
arguments = parser.parse_args()

tensor = open_model(arguments.model).tensor(arguments.tensor)
BLOCKS = np.ascontiguousarray(widened(tensor.read(range(tensor.shape[0])))).reshape(-1, 256)
FORWARD, INVERSE = (Gates(8, (np.pi / 2,) * 8, True, inverse) for inverse in (False, True))
CPU = open_backend("cpu", Settings())
SHOTS = {"cpu": (256, 4096, 65536), "cudaq": (256, 4096, 65536), "qsharp": (64, 256, 4096)}

cudaq.set_target("qpp-cpu")
sys.path.insert(0, str(SOURCES / "cudaq"))
KERNELS = runpy.run_path(str(SOURCES / "cudaq/circuit.py"))
qsharp.init(project_root=str(SOURCES / "qsharp"))


def bare(name: str, blocks: np.ndarray, shots: int | None) -> None:
    """The toolchain's own call in this process, with nothing done about its results."""
    for block in blocks.astype(np.float64):
        state = block / np.linalg.norm(block)
        if name == "qsharp":
            entry = qdk.code.Circuit.Shot if shots else qdk.code.Circuit.Evolve
            qsharp.run(entry, shots or 1, state.tolist(), *FORWARD.arguments, save_events=not shots)
        elif shots:
            cudaq.sample(KERNELS["measure"], KERNELS["prepare"](state), *FORWARD.arguments, shots_count=shots)
        else:
            cudaq.get_state(KERNELS["evolve"], KERNELS["prepare"](state), *FORWARD.arguments)


def timed(work: Callable[..., np.ndarray | None], *given: object) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    result = work(*given)
    return time.perf_counter() - started, result


def error(found: np.ndarray) -> float:
    return float(np.linalg.norm(found - BLOCKS[: len(found)]) / np.linalg.norm(BLOCKS[: len(found)]))


def rounded(blocks: np.ndarray) -> np.ndarray:
    encoder, leaf = FormEncoder(CPU), Leaf(format="INT4")
    return encoder.decode(leaf, blocks.shape, encoder.encode(leaf, blocks))


def measure(name: str, shots: int | None) -> None:
    backend = open_backend(name, Settings(threads=1))

    def ours(blocks: np.ndarray) -> np.ndarray:
        return backend.sample_gates(blocks, FORWARD, shots, 0) if shots else backend.apply_gates(blocks, FORWARD)

    backend.sample_gates(BLOCKS[:1], FORWARD, 1, 0)
    if name != "cpu":
        bare(name, BLOCKS[:1], shots and 1)
    count = {"cpu": len(BLOCKS), "cudaq": 32 if shots else 512, "qsharp": 1 if shots else 32}[name]
    mine, theirs = [], []
    for _ in range(1 if name == "qsharp" and (shots or 0) > 256 else 3):
        seconds, found = timed(ours, BLOCKS[:count])
        mine.append(seconds)
        theirs += [timed(bare, name, BLOCKS[:count], shots)[0]] if name != "cpu" else []
    ms = 1000 * statistics.median(mine) / count
    loop = 1000 * statistics.median(theirs) / count if theirs else None
    errors = " | ".join(f"{error(CPU.apply_gates(one, INVERSE)):.2g}" for one in (found, rounded(found)))
    against = f"{loop:.5g} | {ms / loop:.2f}" if loop else " | "
    print(f"| {name} | {shots or 'exact'} | {count} | {errors} | {ms:.5g} | {against} |", flush=True)


print("| Back end | Shots | Blocks | Error | Then INT4 | ms a block | Bare loop | Ratio |\n" + "|---" * 8 + "|")
seconds, plain = timed(rounded, BLOCKS)
print(f"| No circuit | | {len(plain)} | 0 | {error(plain):.2g} | {1000 * seconds / len(plain):.2g} | | |")
for name, counts in SHOTS.items():
    for shots in (None, *counts):
        measure(name, shots)
