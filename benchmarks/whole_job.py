"""To Q4_K from a checkpoint and from its BF16 GGUF, whole processes: ours against llama.cpp's own tools."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from peer import TENSORROLL, Cost, converter, convertible, local_folder, program, timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="openai-community/gpt2")
parser.add_argument("--repeats", type=int, default=5)
arguments = parser.parse_args()

costs: dict[str, list[Cost]] = {}
with tempfile.TemporaryDirectory() as name:
    scratch, folder = Path(name), local_folder(arguments.model)
    source, full, theirs, ours = (
        convertible(folder, scratch),
        *(scratch / f"{n}.gguf" for n in ("bf16", "peer", "ours")),
    )
    # The first round warms the page cache and is not counted.
    for round_number in range(arguments.repeats + 1):
        found = {
            "convert": timed(sys.executable, converter(), source, "--outtype", "bf16", "--outfile", full),
            "llama-quantize --pure": timed(program("llama-quantize"), "--pure", full, theirs, "Q4_K"),
            "quantize --type Q4_K": timed(TENSORROLL, "quantize", folder, "--type", "Q4_K", "-o", ours),
            "quantize --size": timed(TENSORROLL, "quantize", folder, "--size", theirs.stat().st_size, "-o", ours),
            "quantize BF16.gguf --type Q4_K": timed(TENSORROLL, "quantize", full, "--type", "Q4_K", "-o", ours),
            "--help": timed(TENSORROLL, "--help"),
        }
        for job, cost in found.items():
            costs.setdefault(job, []).extend([cost] * bool(round_number))

seconds = {job: statistics.median(cost.seconds for cost in runs) for job, runs in costs.items()}
print("| Job | Median seconds | Range | Peak MB | Speed-up |\n|---|---|---|---|---|")
for job, runs in costs.items():
    spread = f"{min(cost.seconds for cost in runs):.2f} to {max(cost.seconds for cost in runs):.2f}"
    peer = seconds["llama-quantize --pure"] + seconds["convert"] * ("gguf" not in job)
    speed = f"{peer / seconds[job]:.1f}x" if job.startswith("quantize") else ""
    print(f"| `{job}` | {seconds[job]:.2f} | {spread} | {max(cost.peak_bytes for cost in runs) / 1e6:.0f} | {speed} |")
