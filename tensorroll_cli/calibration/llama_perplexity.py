"""Scores GGUF files in llama.cpp itself, for the architectures whose spelling we do not know. It needs no torch."""

import hashlib
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from ..runtime.errors import InputError, TensorRollError, UnavailableError
from ..runtime.observer import stage
from ..sources.gguf.checkpoint import GgufCheckpoint
from ..targets.artifact import AGAINST, Artifact
from .chat_template import ChatTemplate
from .corpus import MOST_CHARACTERS_A_TOKEN, sample
from .scores import DEFAULT_TEXT, LENGTH, SEQUENCES, Evaluation, Score, default_text

PROGRAM = "llama-perplexity"
_TRIES = 5
"""After a short run on a busy host, it may exit before its log is written out."""
_COMPLAINT = re.compile(r"(?i)error|you need|assert")


def require_program() -> None:
    if not shutil.which(PROGRAM):
        raise UnavailableError(f"only llama.cpp can run these files, and {PROGRAM} is not on PATH; install llama.cpp")


def run_program(model: Path, *arguments: object) -> str:
    command = [PROGRAM, "-m", str(model.absolute()), *map(str, arguments)]
    for _ in range(_TRIES):
        done = subprocess.run(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, text=True, errors="replace")
        if not done.returncode and re.search(r"(Final estimate|Same top p):.*\n", done.stdout):
            return done.stdout
        lines = done.stdout.strip().splitlines() or ["it said nothing"]
        if (cause := next(filter(_COMPLAINT.search, lines), None)) or done.returncode:
            break
    cause = (cause or lines[-1]).strip()
    raise (InputError if "you need" in cause else TensorRollError)(f"{model}: {PROGRAM} failed: {cause}")


def _figure(report: str, label: str) -> float | None:
    found = re.search(rf"{label}\s*(-?\d[\d.]*(e[+-]\d+)?)", report)
    return max(float(found[1]), 0) if found else None


def _template_of(source: GgufCheckpoint) -> ChatTemplate:
    keys = source.header.metadata
    names = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {name: str(keys[key]) for name, key in names.items() if key in keys}
    vocabulary, tokens = keys.get("tokenizer.ggml.tokens"), {}
    for role in ("bos", "eos"):
        id = keys.get(f"tokenizer.ggml.{role}_token_id")
        if isinstance(vocabulary, list) and isinstance(id, int) and 0 <= id < len(vocabulary):
            tokens[role] = vocabulary[id]
    return ChatTemplate(source.source.model, templates, tokens)


def _start_of(path: Path, source: GgufCheckpoint) -> str:
    with _template_of(source) as template:
        excerpts = sample(path, SEQUENCES, MOST_CHARACTERS_A_TOKEN * LENGTH, False, template.text_of)
    return "".join(f"{excerpt.text}\n\n" if excerpt.ends_document else excerpt.text for excerpt in excerpts)


def compare_in_llama_cpp(
    artifacts: Sequence[Artifact], source: GgufCheckpoint, text: Path | None, threads: int, scratch: Path
) -> Evaluation:
    """It scores the same share of as many sequences as our own evaluation, but it also rounds activations."""
    shapes = {name: tensor.shape for name, tensor in source.stored.items()}
    for artifact in artifacts:
        if odd := [one.name for one in artifact.stored_tensors() if shapes.get(one.name) != one.shape]:
            raise InputError(f"{artifact.path}: the source has no {odd[0]} of that shape; {AGAINST}")
    keys = source.header.metadata
    context = keys.get(f"{keys.get('general.architecture')}.context_length")
    length = min(LENGTH, context) if isinstance(context, int) and context else LENGTH
    words = _start_of(text, source) if text else default_text(4 * SEQUENCES * length)
    (scratch / "text").write_text(words, "utf-8", errors="replace")
    logits, scores = scratch / "logits", []
    common = "-c", length, "-b", length, "--chunks", SEQUENCES, "-t", threads, "--kl-divergence-base", logits
    with stage("Scoring", 1 + len(artifacts), "models") as advance:
        first = run_program(source.files()[0], "-f", scratch / "text", "--no-escape", *common)
        for artifact in artifacts:
            advance(1)
            report = run_program(artifact.files[0], "--kl-divergence", *common)
            score = Score(
                path=str(artifact.path),
                bytes=artifact.bytes,
                kl=_figure(report, r"Mean\s+KLD:"),
                kl_standard_error=_figure(report, r"Mean\s+KLD:\s+\S+ \S+"),
                kl_99th_percentile=_figure(report, r"99\.0%\s+KLD:"),
                top_token_agreement=(_figure(report, "Same top p:") or 0) / 100,
                perplexity=_figure(report, r"Mean PPL\(Q\)\s+:"),
            )
            scores.append(score)
    with logits.open("rb") as file:  # A mark, three counts, then the tokens.
        chunks = int.from_bytes(file.read(20)[16:], "little")
        digest = hashlib.sha256(file.read(4 * chunks * length)).hexdigest()
    return Evaluation(
        against=source.source.name,
        text=str(text) if text else DEFAULT_TEXT,
        tokens=chunks * (length - length // 2 - 1),
        tokens_sha256=digest,
        device="llama.cpp's choice",
        runtime=PROGRAM,
        perplexity=_figure(first, "Final estimate: PPL =") or float("inf"),
        artifacts=tuple(scores),
    )
