"""KL divergence from the F32 model, judged by llama-perplexity: ours against llama-quantize at no more bytes."""

import argparse
import hashlib
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from peer import TENSORROLL, converter, convertible, local_folder, program, standard_library_code, timed

from tensorroll_cli.api.inputs import open_model

PRESETS = ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K"]
WITH_STATISTICS = ["calibrated", "converted", "whole", "alone"]
MODES = [*WITH_STATISTICS, "imatrix", "plain"]
"""`converted` starts from the converter's GGUF file, with the checkpoint's statistics. `whole` has no low rank.
`alone` takes each preset as a format for every layer matrix, on both sides, with the embedding and head in Q8_0."""
WHOLE = """import sys, tensorroll_cli.statistics.file as statistics
statistics.WHOLE_COLUMNS = 1 << 30
sys.modules["tensorroll_cli"].calibrate(*sys.argv[1:])"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--prose", type=Path, required=True, help="text to measure on")
parser.add_argument("--imatrix-text", type=Path, required=True, help="other text, for the peer's importance matrix")
parser.add_argument("--work", type=Path, required=True, help="keeps the peer's files, and results by file content")
parser.add_argument("--presets", nargs="+", default=PRESETS)
parser.add_argument("--modes", nargs="+", choices=MODES, default=[mode for mode in MODES if mode != "alone"])
parser.add_argument("--jobs", type=int, default=2, help="texts judged at once, on a core each")
parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens, to measure on")
parser.add_argument("--bench", action="store_true", help="also time both files with llama-bench")
parser.add_argument("--peer-only", action="store_true")
arguments = parser.parse_args()
WORK: Path = arguments.work
WORK.mkdir(parents=True, exist_ok=True)
FOLDER = local_folder(arguments.model)
CHUNKS = ("-c", 512, "-b", 512, "--chunks", arguments.chunks)


def made(path: Path, *command: object) -> Path:
    """Runs the command unless its output is there; `...` stands for the output."""
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        timed(*(unfinished if part is ... else part for part in command))
        unfinished.rename(path)
    return path


def judge(model: Path, logits: Path) -> float:
    against = ("--kl-divergence-base", logits, "--kl-divergence")
    run = timed(program("llama-perplexity"), "-m", model, *CHUNKS, "-t", 1, "--no-warmup", *against)
    return float(re.findall(r"Mean\s+KLD:\s+(\S+)", run.output)[0])


def divergence(model: Path) -> dict[str, float]:
    with model.open("rb") as file:
        known = WORK / f"{hashlib.file_digest(file, 'sha256').hexdigest()}.json"
    if not known.exists():
        with ThreadPoolExecutor(arguments.jobs) as pool:
            known.write_text(json.dumps(dict(zip(BASES, pool.map(partial(judge, model), BASES.values()), strict=True))))
    return dict(json.loads(known.read_text()))


def speeds(*models: Path) -> list[list[float]]:
    """Tokens a second for each model, reading a prompt and then writing. The models take turns; the best run counts."""
    flags = "-p", 128, "-n", 32, "-r", 2, "-o", "jsonl"
    said = timed(program("llama-bench"), "-m", ",".join(map(str, models * 3)), *flags).output
    runs = [max(json.loads(line)["samples_ts"]) for line in said.splitlines() if line.startswith("{")]
    return [[max(runs[2 * model + test :: 2 * len(models)]) for test in (0, 1)] for model in range(len(models))]


code = standard_library_code(WORK / "code.txt")
full = WORK / "f32.gguf"
if not full.exists():
    made(full, sys.executable, converter(), convertible(FOLDER, WORK), "--outtype", "f32", "--outfile", ...)


def base_logits(name: str, text: Path) -> Path:
    given = "-m", full, "-f", text, *CHUNKS, "-t", 1, "--no-warmup"
    return made(WORK / f"{name}.logits", program("llama-perplexity"), *given, "--kl-divergence-base", ...)


TEXTS = {"prose": arguments.prose, "code": code}
with ThreadPoolExecutor(arguments.jobs) as pool:
    BASES = dict(zip(TEXTS, pool.map(base_logits, TEXTS, TEXTS.values()), strict=True))
importance = ("-f", arguments.imatrix_text, "-c", 512, "--chunks", 32, "--no-ppl")
imatrix = made(WORK / "imatrix.gguf", program("llama-imatrix"), "-m", full, *importance, "-o", ...)


def statistics_for(mode: str) -> Path:
    path = WORK / ("whole.stats" if mode == "whole" else "model.stats")
    if not path.exists():
        command = (sys.executable, "-c", WHOLE, FOLDER) if mode == "whole" else (TENSORROLL, "calibrate", FOLDER, "-o")
        cost = timed(*command, path)
        print(f"{path.name}: {cost.seconds:.0f} s, {cost.peak_bytes / 1e6:.0f} MB, {path.stat().st_size / 1e6:.0f} MB")
    return path


print("| Ours | Preset | Peer's bytes | Peer's KL, prose / code | Our KL | Ratio | Our seconds |\n" + "|---" * 7 + "|")
for mode in arguments.modes:
    for preset in arguments.presets:
        given = () if mode == "plain" else ("--imatrix", imatrix)
        name, mix = f"{preset}{'-imatrix' * bool(given)}", (full, ..., preset)
        if mode == "alone":
            name, mix = f"{name}-alone", ("--tensor-type", f"blk={preset}", full, ..., "Q8_0")
        theirs = made(WORK / f"{name}.gguf", program("llama-quantize"), *given, *mix)
        size, peer = theirs.stat().st_size, divergence(theirs)
        if arguments.peer_only:
            print(mode, preset, size, peer, flush=True)
            continue
        ours, given = WORK / "ours.gguf", ("--stats", statistics_for(mode)) if mode in WITH_STATISTICS else given
        source = full if mode == "converted" else FOLDER
        budget = ("--type", preset, "--set", "^(token_embd|output)=Q8_0") if mode == "alone" else ("--size", size)
        seconds = timed(TENSORROLL, "quantize", source, *budget, *given, "-o", ours).seconds
        found = divergence(ours)
        row = {
            "model": open_model(FOLDER).source.name,
            "mode": mode,
            "preset": preset,
            "bytes": size,
            "peer": peer,
            "ours": found,
        }
        (WORK / f"row-{mode}-{preset}.json").write_text(json.dumps(row))
        cells = [" / ".join(f"{kl:.4f}" for kl in side.values()) for side in (peer, found)]
        ratio = " / ".join(f"{found[name] / peer[name]:.2f}" for name in peer)
        print(f"| {mode} | {preset} | {size:,} | {' | '.join(cells)} | {ratio} | {seconds:.0f} |", flush=True)
        if arguments.bench:
            for test, other, own in zip(("reading", "writing"), *speeds(theirs, ours), strict=True):
                print(f"{preset}, {test}: {own:.1f} tokens a second to {other:.1f}, {own / other:.2f}", flush=True)
