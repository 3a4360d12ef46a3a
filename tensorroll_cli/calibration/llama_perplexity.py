"""Scores GGUF files in llama.cpp itself, for the architectures whose spelling we do not know. It needs no torch."""

import hashlib
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT
from typing import NamedTuple

from ..models import Model
from ..runtime.errors import InputError, TensorRollError, UnavailableError
from ..runtime.files import naming_a_full_disk, temporary_folder
from ..runtime.needs import Needs
from ..runtime.observer import stage
from ..sources.checkpoint import Checkpoint
from ..sources.gguf.checkpoint import GgufCheckpoint
from ..targets.artifact import Artifact, OtherModelError
from .chat_template import ChatTemplate
from .corpus import MOST_CHARACTERS_A_TOKEN, sample
from .scores import DEFAULT_TEXT, LENGTH, SEQUENCES, Evaluation, Score, Scorer, default_text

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
        cause = next(filter(_COMPLAINT.search, lines), None)
        if cause or done.returncode:
            break
    cause = (cause or lines[-1]).strip()
    raise (InputError if "you need" in cause else TensorRollError)(f"{model}: {PROGRAM} failed: {cause}")


def _figure(report: str, label: str) -> float | None:
    match = re.search(rf"{label}\s*(-?\d[\d.]*(e[+-]\d+)?)", report)
    return max(float(match[1]), 0) if match else None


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


class _Source(NamedTuple):
    checkpoint: GgufCheckpoint
    arguments: tuple[object, ...]
    """Those that make another run use its text and its logits."""
    evaluation: Evaluation


class LlamaCppScorer(Scorer, ExitStack):
    """It scores the same share of as many sequences as our own evaluation, but it also rounds activations."""

    def __init__(self, model: Model, convert: Callable[[Path], Model] | None, text: Path | None, threads: int) -> None:
        """`convert` writes the model to a GGUF file, unless it is one."""
        super().__init__()
        self._model, self._convert, self._text, self._threads = model, convert, text, threads
        self._source: _Source | None = None

    @property
    def needs(self) -> Needs:
        """The source's logits, in 16 bits for half of the tokens. The cap is not for another program."""
        tensors = self._model.checkpoint.stored.values()
        vocabulary = max((tensor.shape[0] for tensor in tensors if len(tensor.shape) == 2), default=0)
        converted_bytes = sum(tensor.bytes for tensor in tensors) if self._convert else 0
        return Needs(scratch=SEQUENCES * LENGTH * vocabulary + converted_bytes)

    def check(self, artifact: Artifact) -> None:
        if not artifact.runs_in_llama_cpp:
            raise InputError(
                f"{artifact.path}: llama.cpp must run the GGUF files, and cannot run this; evaluate it apart"
            )
        if not self._convert:
            _check_shapes(artifact, self._model.checkpoint)

    def _run_source(self, scratch: Path | None) -> _Source:
        folder = self.enter_context(temporary_folder(scratch))
        text, logits = folder / "text", folder / "logits"
        self.needs.check_disk(logits)
        source = (self._convert(folder / "source.gguf") if self._convert else self._model).checkpoint
        assert isinstance(source, GgufCheckpoint)
        keys = source.header.metadata
        context = keys.get(f"{keys.get('general.architecture')}.context_length")
        length = min(LENGTH, context) if isinstance(context, int) and context else LENGTH
        words = _start_of(self._text, source) if self._text else default_text(4 * SEQUENCES * length)
        with naming_a_full_disk(text):
            text.write_text(words, "utf-8", errors="replace")
        sizes = "-c", length, "-b", length, "--chunks", SEQUENCES
        arguments = *sizes, "-t", self._threads, "--kl-divergence-base", logits
        with stage("Scoring", 1, "models"):
            report = run_program(source.files()[0], "-f", text, "--no-escape", *arguments)
        with logits.open("rb") as file:  # A mark, three counts, then the tokens.
            chunks = int.from_bytes(file.read(20)[16:], "little")
            digest = hashlib.sha256(file.read(4 * chunks * length)).hexdigest()
        evaluation = Evaluation(
            against=source.source.name,
            text=str(self._text) if self._text else DEFAULT_TEXT,
            tokens=chunks * (length - length // 2 - 1),
            tokens_sha256=digest,
            device="llama.cpp's choice",
            runtime=PROGRAM,
            perplexity=_figure(report, "Final estimate: PPL =") or float("inf"),
            artifacts=(),
        )
        return _Source(source, arguments, evaluation)

    def score(self, artifact: Artifact, scratch: Path | None) -> Evaluation:
        source = self._source = self._source or self._run_source(scratch)
        _check_shapes(artifact, source.checkpoint)
        with stage("Scoring", 1, "models"):
            report = run_program(artifact.files[0], "--kl-divergence", *source.arguments)
        score = Score(
            path=str(artifact.path),
            bytes=artifact.bytes,
            kl=_figure(report, r"Mean\s+KLD:"),
            kl_standard_error=_figure(report, r"Mean\s+KLD:\s+\S+ \S+"),
            kl_99th_percentile=_figure(report, r"99\.0%\s+KLD:"),
            top_token_agreement=(_figure(report, "Same top p:") or 0) / 100,
            perplexity=_figure(report, r"Mean PPL\(Q\)\s+:"),
        )
        return source.evaluation.model_copy(update={"artifacts": (score,)})


def _check_shapes(artifact: Artifact, source: Checkpoint) -> None:
    shapes = {name: tensor.shape for name, tensor in source.stored.items()}
    for tensor in artifact.stored_tensors():
        if shapes.get(tensor.name) != tensor.shape:
            raise OtherModelError(f"{artifact.path}: the source has no {tensor.name} of that shape")
