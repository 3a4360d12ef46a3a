"""llm-compressor's GPTQ and AutoRound beside us, at the same bytes: KL divergence, time and peak memory."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from peer import TENSORROLL, TOOLS, Cost, local_folder, standard_library_code, timed
from third_text import third_text

ENVIRONMENTS = {
    "llmcompressor": ["llmcompressor==0.15.0"],
    "auto-round": ["auto-round==0.16.1", "compressed-tensors", "gguf", "sentencepiece"],
}
JOBS = {"gptq": "llmcompressor", "autoround": "auto-round", "autoround-gguf": "auto-round"}
FOLDER = ("--target", "compressed-tensors")
OURS = {"ours": FOLDER, "ours, every width and an FP8 embedding": (*FOLDER, "--formats", "INT*,FP8")}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prose", type=Path, required=True, help="text to measure on")
parser.add_argument("--their-text", type=Path, help="for the rivals to calibrate on; by default, a model writes it")
parser.add_argument("--work", type=Path, required=True, help="keeps the rivals' outputs and the statistics")
parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
parser.add_argument("--samples", type=int, default=128, help="of 512 tokens")
parser.add_argument("--steps", type=int, default=50, help="of AutoRound's tuning, a block")
arguments = parser.parse_args()
WORK, MODEL = arguments.work, local_folder(arguments.model)
WORK.mkdir(parents=True, exist_ok=True)
TEXTS = arguments.prose, standard_library_code(WORK / "code.txt")


def python_of(name: str) -> Path:
    subprocess.run([sys.executable, "-m", "venv", TOOLS / name], check=True)
    timed(python := TOOLS / name / "bin/python", "-m", "pip", "install", "torch==2.13.0", *ENVIRONMENTS[name])
    return python


def once(name: str, *command: object) -> Cost:
    if not (kept := WORK / f"{name}.json").exists():
        kept.write_text(json.dumps(vars(timed(*command))))
    return Cost(**json.loads(kept.read_text()))


def show(rows: dict[str, tuple[Path, float, int]]) -> None:
    command = [TENSORROLL, "eval", *(path for path, _, _ in rows.values()), "--against", MODEL, "--json", "--text"]
    scores = [json.loads(subprocess.check_output([*command, text]))["artifacts"] for text in TEXTS]
    for (name, (_, seconds, peak)), prose, code in zip(rows.items(), *scores, strict=True):
        divergence = f"{prose['kl']:.4f} / {code['kl']:.4f}"
        print(f"| {name} | {prose['bytes']:,} | {divergence} | {seconds:.0f} | {peak / 1e9:.1f} |", flush=True)


their_text = arguments.their_text or third_text(WORK / "third.txt")
calibrating = once("calibrate", TENSORROLL, "calibrate", MODEL, "-o", statistics := WORK / "model.stats")
print(f"Our times include calibrate's {calibrating.seconds:.0f} s.\n")
print("| Tool | Bytes | KL, prose / code | Seconds | Peak GB |\n" + "|---" * 5 + "|")
for job in arguments.jobs:
    script, settings = (
        Path(__file__).with_name("rival_jobs.py"),
        ("--samples", arguments.samples, "--steps", arguments.steps),
    )
    cost = once(job, python_of(JOBS[job]), script, job, MODEL, their_text, WORK / job, *settings)
    gguf = job.endswith("gguf")
    theirs = next((WORK / job).rglob("*.gguf" if gguf else "*.safetensors"))
    rows = {job: (theirs if gguf else theirs.parent, cost.seconds, cost.peak_bytes)}
    for number, (name, flags) in enumerate(({"ours": ()} if gguf else OURS).items()):
        out, size = WORK / f"ours-{number}{'.gguf' * gguf}", theirs.stat().st_size
        cost = timed(TENSORROLL, "quantize", MODEL, "--size", size, "--stats", statistics, *flags, "-o", out)
        rows[name] = out, calibrating.seconds + cost.seconds, max(calibrating.peak_bytes, cost.peak_bytes)
    show(rows)
