"""mlx-lm's own methods beside us, at no more bytes: KL divergence and time. A second run resumes."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from peer import TENSORROLL, TOOLS, local_folder, standard_library_code, timed
from third_text import third_text

METHODS = ("convert", "gptq", "awq", "dynamic_quant", "dwq")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prose", type=Path, required=True, help="text to measure on")
parser.add_argument("--work", type=Path, required=True, help="keeps the outputs and the statistics")
parser.add_argument("--their-text", type=Path, help="for mlx-lm to calibrate on; by default, a small model writes it")
parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
parser.add_argument("--bits", nargs="+", type=int, default=[3, 4])
parser.add_argument("--samples", type=int, default=32, help="of 512 tokens")
parser.add_argument("--seconds", type=int, default=1800, help="the most that a method may take")
arguments = parser.parse_args()
WORK, MODEL = arguments.work.absolute(), local_folder(arguments.model)
WORK.mkdir(parents=True, exist_ok=True)
TEXTS = arguments.prose, standard_library_code(WORK / "code.txt")
MLX_LM, WIDE = (sys.executable, "-m", "mlx_lm"), WORK / "f32"
BLAS = str(TOOLS / "llama.cpp/lib/libmkl_rt.so")
"""MLX's Linux wheel has the reference BLAS, which is many times slower than this one, from `make llama-cpp`."""


def once(name: str, *command: object) -> float | str:
    """Its seconds, or why it did not finish."""
    if not (kept := WORK / f"{name}.json").exists():
        started, own = time.perf_counter(), {"HOME": str(WORK), "LD_PRELOAD": BLAS} if command[:3] == MLX_LM else {}
        settings = {"cwd": WORK, "env": os.environ | own, "timeout": arguments.seconds if own else None}
        try:
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
            outcome = done.stderr.strip().splitlines()[-1] if done.returncode else time.perf_counter() - started
        except subprocess.TimeoutExpired:
            outcome = f"not done in {arguments.seconds} s"
        kept.write_text(json.dumps(outcome))
    return json.loads(kept.read_text())


def give_text() -> None:
    """Where mlx-lm looks for its own."""
    text = (arguments.their_text or third_text(WORK / "third.txt")).read_text()[: 4 * 512 * arguments.samples]
    (WORK / ".cache/mlx-lm").mkdir(parents=True, exist_ok=True)
    (WORK / ".cache/mlx-lm/calibration_v5.txt").write_text(text)
    lines = (json.dumps({"text": text[at : at + 1000]}) for at in range(0, len(text), 1000))
    (WORK / "train.jsonl").write_text("\n".join(lines))


def theirs(method: str, bits: int, out: Path) -> float | str:
    """On a processor, MLX multiplies only F32 at BLAS's speed. So a method runs in that, and its result is narrowed."""
    if method == "convert":
        return once(out.name, *MLX_LM, method, "--hf-path", MODEL, "--mlx-path", out, "-q", "--q-bits", bits)
    give_text()
    once("f32", *MLX_LM, "convert", "--hf-path", MODEL, "--mlx-path", WIDE, "--dtype", "float32")
    flags = {
        "gptq": ("--bits", bits),
        "awq": ("--bits", bits, "--num-samples", arguments.samples),
        # In F32, scales and biases count half a bit more.
        "dynamic_quant": ("--low-bits", bits, "--high-bits", bits + 1, "--target-bpw", bits + 1.5),
        "dwq": ("--bits", bits, "--data-path", WORK, "--num-samples", arguments.samples),
    }[method]
    wide = out.with_suffix(".f32")
    if not isinstance(seconds := once(out.name, *MLX_LM, method, "-m", WIDE, "--mlx-path", wide, *flags), str):
        once(f"{out.name}-narrow", *MLX_LM, "convert", "--hf-path", wide, "--mlx-path", out, "--dtype", "bfloat16")
    return seconds


calibrating = once("calibrate", TENSORROLL, "calibrate", MODEL, "-o", statistics := WORK / "model.stats")
rows = dict[str, tuple[Path, float]]()
for method in arguments.methods:
    for bits in arguments.bits:
        if isinstance(seconds := theirs(method, bits, out := WORK / f"{method}-{bits}"), str):
            print(f"{method}, {bits} bits: {seconds}", flush=True)
            continue
        rows[f"{method}, {bits} bits"] = out, seconds
        size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
        ways = {"ours": ("--stats", statistics)} | ({"ours, uncalibrated": ()} if method == "convert" else {})
        for name, flags in ways.items():
            ours = WORK / f"ours-{len(rows)}"
            cost = timed(TENSORROLL, "quantize", MODEL, "--target", "mlx", "--size", size, *flags, "-o", ours)
            rows[f"{name}, at {method}'s size for {bits} bits"] = ours, cost.seconds + calibrating * bool(flags)

command = [TENSORROLL, "eval", *(path for path, _ in rows.values()), "--against", MODEL, "--json", "--text"]
scores = [json.loads(subprocess.check_output([*command, text]))["artifacts"] for text in TEXTS]
print(f"\nOur times include calibrate's {calibrating:.0f} s.\n")
print("| Tool | Bytes | KL, prose / code | Seconds |\n" + "|---" * 4 + "|")
for (name, (_, seconds)), prose, code in zip(rows.items(), *scores, strict=True):
    print(f"| {name} | {prose['bytes']:,} | {prose['kl']:.4f} / {code['kl']:.4f} | {seconds:.0f} |")
