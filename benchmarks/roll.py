"""The roll container against the best single GGUF format at no more bytes: weight error and output error."""

import argparse
import math
import os
import tempfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As the command sets it.

import numpy as np
from outputs import model_outputs
from peer import local_folder
from safetensors.numpy import load_file

import tensorroll_cli as tensorroll
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.api.planning import open_target
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.planning.roll.planner import RollPlanner
from tensorroll_cli.runtime.jobs import Resources
from tensorroll_cli.statistics import Statistics

MODELS = ["openai/whisper-tiny", "distilbert/distilbert-base-uncased", "timm/resnet18.a1_in1k", "openai-community/gpt2"]
RIVALS = [["Q3_K"], ["Q4_K", "IQ4_NL", "IQ4_XS", "Q4_0"], ["Q5_K", "Q5_0", "Q4_1"]]
"""In the container their blocks run on across rows, so that every matrix can take them."""
SWITCHES = ["SPLIT", "ROUTED", "RECONSTRUCTED", "FACTORIZE", "PRUNED", "MERGED", "QUANTUM-ENCODED", "haar", "balance"]
SWITCHES += ["QUANTUM-ENCODED haar"]
BARE = tensorroll.PlanOptions(target="roll", carry="off")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=MODELS)
parser.add_argument("--ablate", action="store_true", help="instead, switch off each decision in turn, near 4.5 bits")
arguments = parser.parse_args()


def restored(container: Path) -> dict[str, np.ndarray]:
    tensorroll.restore(container, PLAIN)
    return load_file(PLAIN)


def weight_error(found: dict[str, np.ndarray], source: dict[str, np.ndarray]) -> float:
    """Relative squared error, averaged over the tensors by size."""
    errors = [
        values.size * np.square(found[name] - values).sum(dtype="f8") / np.square(values).sum(dtype="f8")
        for name, values in source.items()
        if not np.array_equal(found[name], values)
    ]
    return math.fsum(errors) / sum(values.size for values in source.values())


def compare(model: str, folder: Path, source: dict[str, np.ndarray]) -> None:
    expected = model_outputs(folder, source)

    def errors() -> tuple[float, float]:
        found = restored(ROLL)
        moved = np.square(model_outputs(folder, found) - expected).sum() / np.square(expected).sum()
        return weight_error(found, source), float(moved)

    for formats in RIVALS:
        singles, sizes = {}, []
        for format in formats:
            sizes.append(tensorroll.quantize(folder, ROLL, tensorroll.Budget(type=format), BARE)[0].artifacts[0].bytes)
            singles[format] = errors()
        best = min(singles, key=singles.__getitem__)
        size = sizes[formats.index(best)]
        tensorroll.quantize(folder, ROLL, tensorroll.Budget(size=size), BARE)
        ours, theirs = errors(), singles[best]
        cells = [f"{mine:.3g} / {other:.3g} = {mine / other:.2f}" for mine, other in zip(ours, theirs, strict=True)]
        print(f"| {model} | {best} | {size:,} | {' | '.join(cells)} |", flush=True)


def ablate(model: str, folder: Path, source: dict[str, np.ndarray]) -> None:
    size = tensorroll.quantize(folder, ROLL, tensorroll.Budget(type="Q4_K"), BARE)[0].artifacts[0].bytes

    def error(without: str) -> float:
        target = open_target(open_model(folder), BARE)
        planner = RollPlanner(target, BARE, CpuBackend, frozenset(without.split()))
        budget = tensorroll.Budget(size=size)
        plan_for = planner.measure([budget], Statistics(target.model), Resources())
        tensorroll.run(plan_for(budget), ROLL)
        return weight_error(restored(ROLL), source)

    full = error("")
    print(f"| {model} | {' | '.join(f'{error(switch) / full:.3f}' for switch in SWITCHES)} |", flush=True)


titles = ["Single format", "Bytes", "Weight error, ours / its", "Output error"]
titles = SWITCHES if arguments.ablate else titles
print(f"| Model | {' | '.join(titles)} |\n{'|---' * (len(titles) + 1)}|")
with tempfile.TemporaryDirectory() as scratch:
    ROLL, PLAIN = Path(scratch, "roll.safetensors"), Path(scratch, "plain.safetensors")
    for model in arguments.models:
        folder = local_folder(model)
        (ablate if arguments.ablate else compare)(
            model.rpartition("/")[2], folder, load_file(folder / "model.safetensors")
        )
