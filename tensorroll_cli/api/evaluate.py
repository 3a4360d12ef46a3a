"""How close artifacts stay to their source."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from .. import __version__
from ..backends.lazy import LazyBackend
from ..backends.protocol import Settings
from ..calibration import require_extra
from ..calibration.llama_perplexity import LlamaCppScorer, require_program
from ..calibration.scores import Evaluation, Scorer
from ..calibration.text_files import text_files
from ..execution.options import RunOptions
from ..models import Model
from ..runtime.errors import InputError
from ..runtime.files import cache_folder, remove_abandoned_scratch, stamp, write_to_cache
from ..runtime.jobs import Resources
from ..runtime.observer import note
from ..targets import open_artifact
from ..targets.artifact import Artifact
from .calibrate import torch_device
from .converting import converted, find_converter, lacks_family
from .inputs import AnyModel, open_model


def evaluate(
    artifacts: Sequence[str | Path],
    against: AnyModel,
    text: str | Path | None = None,
    revision: str | None = None,
    running: RunOptions | None = None,
    *,
    converter: str | Path | None = None,
    lora: str | Path | None = None,
) -> Evaluation:
    """KL divergence, top-token agreement and perplexity of artifacts against the checkpoint they were made from."""
    if not artifacts or isinstance(artifacts, str):
        raise InputError("give a list of one or more artifacts to evaluate")
    running, text = running or RunOptions(), Path(text) if text else None
    model, resources = open_model(against, revision=revision, lora=lora), running.resources()
    if model.has_family:
        require_extra()
    opened = [open_artifact(Path(path)) for path in artifacts]
    # The system's temporary folder may be small, or in memory.
    folder = opened[0].path.parent
    remove_abandoned_scratch(folder)
    scratch = folder if os.access(folder, os.W_OK) else None
    is_gguf = any(artifact.runs_in_llama_cpp for artifact in opened)
    with scorer_for(model, is_gguf, text, running, resources, converter) as scorer:
        for artifact in opened:
            scorer.check(artifact)
        scorer.needs.check_memory(resources.memory)
        inputs = [*model.checkpoint.files(), *text_files([text] if text else [])]
        settings = repr((type(scorer), running.backend, text, os.environ.get("TENSORROLL_EXACT_PRODUCTS")))
        kept = [_kept_score(artifact, inputs, settings) for artifact in opened]
        evaluations = [_resumed(scorer, artifact, path, scratch) for artifact, path in zip(opened, kept, strict=True)]
    for path in kept:
        with suppress(OSError):
            path.unlink()
    scores = tuple(evaluation.artifacts[0] for evaluation in evaluations)
    return evaluations[0].model_copy(update={"artifacts": scores})


def _kept_score(artifact: Artifact, inputs: Sequence[Path], settings: str) -> Path:
    """Where its score waits until the command has all of them. `eval` has no output that could hold a journal."""
    files = [*artifact.files, *artifact.path.glob("*.json"), *inputs]
    facts = __version__, settings, artifact.path, [(path.absolute(), stamp(path)) for path in files]
    return cache_folder() / "scores" / f"{xxhash.xxh3_128_hexdigest(ascii(facts).encode())}.json"


def _resumed(scorer: Scorer, artifact: Artifact, kept: Path, scratch: Path | None) -> Evaluation:
    with suppress(InputError):
        evaluation = Evaluation.read(kept)
        note(f"{artifact.path}: carrying on with the score that an earlier run left")
        return evaluation
    evaluation = scorer.score(artifact, scratch)
    write_to_cache(kept, evaluation.as_bytes())
    return evaluation


@contextmanager
def scorer_for(
    model: Model,
    is_gguf: bool,
    text: Path | None,
    running: RunOptions,
    resources: Resources,
    converter: str | Path | None = None,
) -> Iterator[Scorer]:
    """For artifacts of this model, which are GGUF files or not. It reads no weight until the first is scored."""
    if is_gguf and not model.has_family:
        script = find_converter(model, converter) if lacks_family(model) else None
        if not script and model.runs_in_transformers:
            model.language("evaluated")
        require_program()
        convert = (lambda path: converted(model, script, path)) if script else None
        with LlamaCppScorer(model, convert, text, resources.threads) as scorer:
            yield scorer
        return
    require_extra()
    if not model.checkpoint.config:
        model.language("evaluated")
    from ..calibration.evaluation import TorchScorer
    from ..inference.tensors import packed_if_possible

    decoder = LazyBackend("cpu", Settings()).opened
    yield TorchScorer(model, text, torch_device(running), decoder, packed_if_possible, resources)
