"""From a checkpoint to a calibrated Q4_K_M-sized file, whole processes: ours against llama.cpp's three steps."""

import argparse
import json
import sys
from pathlib import Path

from peer import TENSORROLL, converter, local_folder, program, timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--imatrix-text", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True, help="keeps finished steps; quality.py can go on from it")
parser.add_argument("--chunks", type=int, default=64, help="of 512 tokens, for llama-imatrix")
parser.add_argument("--memory", nargs="*", default=["3GB"], help="caps to try too")
arguments = parser.parse_args()
WORK: Path = arguments.work
WORK.mkdir(parents=True, exist_ok=True)
FOLDER, KEPT = local_folder(arguments.model), WORK / "costs.json"
costs = json.loads(KEPT.read_text()) if KEPT.exists() else {}


def step(label: str, *command: object) -> None:
    if label not in costs:
        cost = timed(*command)
        costs[label] = cost.seconds, cost.peak_bytes
        KEPT.write_text(json.dumps(costs))
    print(f"| `{label}` | {costs[label][0]:.0f} | {costs[label][1] / 1e6:,.0f} |", flush=True)


full, imatrix, theirs, stats = (
    WORK / name for name in ("bf16.gguf", "imatrix.gguf", "Q4_K_M-imatrix.gguf", "model.stats")
)
chunks = "-f", arguments.imatrix_text, "-c", 512, "--chunks", arguments.chunks, "--no-ppl"
print("| Step | Seconds | Peak MB |\n|---|---|---|")
step("convert", sys.executable, converter(), FOLDER, "--outtype", "bf16", "--outfile", full)
step("llama-imatrix", program("llama-imatrix"), "-m", full, *chunks, "-o", imatrix)
step("llama-quantize", program("llama-quantize"), "--imatrix", imatrix, full, theirs, "Q4_K_M")
asked = FOLDER, "--size", theirs.stat().st_size, "-o", WORK / "ours.gguf"
step("calibrate", TENSORROLL, "calibrate", FOLDER, "-o", stats)
step("quantize --stats", TENSORROLL, "quantize", *asked, "--stats", stats)
for cap in arguments.memory:
    step(f"quantize --calibrate --memory {cap}", TENSORROLL, "quantize", *asked, "--calibrate", "--memory", cap)
print(f"\nThe statistics take {stats.stat().st_size / full.stat().st_size:.1%} of the BF16 weights.")
