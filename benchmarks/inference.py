"""Tokens a second, load time and memory of a packed container, beside transformers on its source and llama-bench.

Each model runs in a process of its own. Memory is what that process gains after torch and transformers are imported.
"""

import argparse
import gc
import json
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import transformers

from tensorroll_cli import load_model

PROMPT_TOKENS = 512


class Result(NamedTuple):
    writing: float
    reading: float
    load_seconds: float | None = None
    memory_bytes: int | None = None


def best_seconds(work: Callable[[], object], runs: int) -> float:
    seconds = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


@torch.inference_mode()
def measure_torch(arguments: argparse.Namespace, source_dtype: str | None) -> Result:
    """The container, or with a dtype its source."""
    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(arguments.source)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    process = psutil.Process()
    resident_before = process.memory_info().rss
    started = time.perf_counter()
    model = (
        kind.from_pretrained(arguments.source, dtype=source_dtype) if source_dtype else load_model(arguments.container)
    )
    load_seconds = time.perf_counter() - started

    prompt = torch.randint(config.get_text_config().vocab_size, (1, PROMPT_TOKENS), generator=torch.manual_seed(0))
    lengths = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
    writing = best_seconds(lambda: model.generate(prompt[:, :1], do_sample=False, **lengths), arguments.runs)
    gc.collect()
    memory_bytes = process.memory_info().rss - resident_before
    reading = best_seconds(lambda: model.generate(prompt, do_sample=False, max_new_tokens=1), arguments.runs)
    return Result(arguments.tokens / writing, PROMPT_TOKENS / reading, load_seconds, memory_bytes)


def measure_llama_cpp(arguments: argparse.Namespace) -> Result:
    options = {"-m": arguments.gguf, "-p": PROMPT_TOKENS, "-n": arguments.tokens, "-t": arguments.threads}
    options |= {"-r": arguments.runs, "-o": "json"}
    command = ["llama-bench", *(str(word) for option in options.items() for word in option)]
    tests = json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout)
    speeds = {bool(test["n_gen"]): max(test["samples_ts"]) for test in tests}
    return Result(writing=speeds[True], reading=speeds[False])


def show(label: str, result: Result) -> None:
    load = "" if result.load_seconds is None else f"{result.load_seconds:.2f}"
    memory = "" if result.memory_bytes is None else f"{result.memory_bytes / 1e6:,.0f}"
    print(f"| {label} | {result.writing:.1f} | {result.reading:.0f} | {load} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("container", type=Path, help="of a causal language model")
    parser.add_argument("source", help="the folder or the Hub id that it was made from")
    parser.add_argument("--gguf", type=Path, help="for llama-bench, which should be built for this processor")
    parser.add_argument("--dtypes", nargs="*", default=["bfloat16", "float32"], help="to run the source in")
    parser.add_argument("--tokens", type=int, default=64, help="how many to write")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runs", type=int, default=3, help="the best counts")
    arguments = parser.parse_args()

    print(f"| Model | Writing, tokens/s | Reading {PROMPT_TOKENS}, tokens/s | Load, s | Memory while writing, MB |")
    print("|---|---|---|---|---|")
    labels = {None: f"container of {arguments.container.stat().st_size / 1e6:,.0f} MB"}
    labels |= {dtype: f"source in {dtype}" for dtype in arguments.dtypes}
    for dtype, label in labels.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            show(label, pool.submit(measure_torch, arguments, dtype).result())
    if arguments.gguf and shutil.which("llama-bench"):
        show(f"llama-bench on {arguments.gguf.stat().st_size / 1e6:,.0f} MB", measure_llama_cpp(arguments))
    else:
        print("\nllama-bench was not run: it must be on PATH, and needs --gguf")


if __name__ == "__main__":
    main()
