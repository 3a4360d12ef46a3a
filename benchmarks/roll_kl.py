"""KL divergence of the roll container against our own GGUF file of the same size, both with statistics, by `eval`."""

import argparse
import tempfile
from pathlib import Path

from peer import TENSORROLL, local_folder, timed

import tensorroll_cli as tensorroll

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--stats", type=Path, required=True)
parser.add_argument("--prose", type=Path, required=True, help="text to measure on, beside `eval`'s own")
parser.add_argument("--bits", nargs="+", default=["4.5", "5.5"])
arguments = parser.parse_args()

print(
    "| Bits | Bytes | GGUF's KL, prose / `eval`'s text | The container's | Ratio | Seconds, GGUF / container |\n"
    + "|---" * 6
    + "|"
)
with tempfile.TemporaryDirectory() as scratch:
    folder, files = local_folder(arguments.model), [Path(scratch, name) for name in ("m.gguf", "m.safetensors")]
    command = (TENSORROLL, "quantize", folder, "--stats", arguments.stats, "-o")
    for bits in arguments.bits:
        costs = [timed(*command, files[0], "--bits", bits)]
        costs.append(timed(*command, files[1], "--size", size := files[0].stat().st_size))
        texts = [
            [one.kl for one in tensorroll.evaluate(files, folder, text).artifacts] for text in (arguments.prose, None)
        ]
        cells = [" / ".join(f"{kl:.4f}" for kl in side) for side in zip(*texts, strict=True)]
        ratio, seconds = (
            " / ".join(f"{ours / gguf:.2f}" for gguf, ours in texts),
            " / ".join(f"{cost.seconds:.0f}" for cost in costs),
        )
        print(f"| {bits} | {size:,} | {' | '.join(cells)} | {ratio} | {seconds} |", flush=True)
