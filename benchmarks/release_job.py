"""A release of eight sizes, whole processes: `tensorroll release` against the same job with llama.cpp's programs."""

import argparse
import json
import sys
from pathlib import Path

from peer import TENSORROLL, converter, local_folder, program, timed

from tensorroll_cli.calibration.scores import LENGTH, SEQUENCES, default_text
from tensorroll_cli.publishing.ledger import Release
from tensorroll_cli.targets.gguf import GgufTarget

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--imatrix-text", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True, help="keeps finished steps")
parser.add_argument("--chunks", type=int, default=64, help="of 512 tokens, for llama-imatrix")
arguments = parser.parse_args()
WORK: Path = arguments.work
WORK.mkdir(parents=True, exist_ok=True)
KEPT, PRESETS = WORK / "seconds.json", [preset for _, preset in GgufTarget.publishing.ladder]
seconds = json.loads(KEPT.read_text()) if KEPT.exists() else {}


def step(label: str, *command: object) -> float:
    if label not in seconds:
        seconds[label] = timed(*command).seconds
        KEPT.write_text(json.dumps(seconds))
    return float(seconds[label])


full, imatrix, logits, text, out = (WORK / one for one in ("bf16.gguf", "imatrix.gguf", "logits", "text.txt", "out"))
text.write_text(default_text())
theirs = {preset: WORK / f"{preset}.gguf" for preset in PRESETS}
chunks = "-f", arguments.imatrix_text, "-c", 512, "--chunks", arguments.chunks, "--no-ppl"
judge = program("llama-perplexity"), "-c", LENGTH, "--chunks", SEQUENCES, "--kl-divergence-base", logits
convert = sys.executable, converter(), local_folder(arguments.model), "--outtype", "bf16", "--outfile", full
peer = {
    "convert": step("convert", *convert),
    "llama-imatrix": step("imatrix", program("llama-imatrix"), "-m", full, *chunks, "-o", imatrix),
    "llama-quantize": sum(
        step(preset, program("llama-quantize"), "--imatrix", imatrix, full, path, preset)
        for preset, path in theirs.items()
    ),
    "llama-perplexity": step("logits", *judge, "-m", full, "-f", text)
    + sum(step(f"KL of {preset}", *judge, "-m", path, "--kl-divergence") for preset, path in theirs.items()),
}
ours = step("release", TENSORROLL, "release", arguments.model, "-o", out)
print(" + ".join(f"{name} {took:.0f}" for name, took in peer.items()), f"= {sum(peer.values()):.0f} s")
print(f"release: {ours:.0f} s, {ours / sum(peer.values()):.2f} of that\n", flush=True)

timed(
    TENSORROLL, "release", arguments.model, "-o", out, *(one for path in theirs.values() for one in ("--compare", path))
)
rows = {(row.label, bool(row.budget)): row for row in Release.read(out / "release.json").rows}
print("| Preset | llama.cpp's bytes | Ours, over that | llama.cpp's KL | Our KL | Ratio |\n" + "|---" * 6 + "|")
for other, own in ((rows[preset, False], rows[preset, True]) for preset in PRESETS):
    divergences = f"{other.score.kl:.4f} | {own.score.kl:.4f} | {own.score.kl / other.score.kl:.2f}"
    print(f"| {own.label} | {other.bytes:,} | {own.bytes / other.bytes:.3f} | {divergences} |")
