"""How close artifacts stay to their source."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from ..backends.lazy import LazyBackend
from ..backends.protocol import Settings
from ..calibration import require_extra
from ..calibration.llama_perplexity import compare_in_llama_cpp, require_program
from ..calibration.scores import Evaluation
from ..execution.options import RunOptions
from ..execution.reading import RestoredWeights
from ..execution.verification import refuse_damaged
from ..models import Model
from ..runtime.errors import InputError
from ..sources.gguf.checkpoint import GgufCheckpoint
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
    return scored(
        artifacts, open_model(against, revision=revision, lora=lora), text, running or RunOptions(), converter
    )


def scored(
    artifacts: Sequence[str | Path],
    model: Model,
    text: str | Path | None,
    running: RunOptions,
    converter: str | Path | None,
    folder: Path | None = None,
) -> Evaluation:
    """Its own files go in `folder`. By default that is the artifacts', as the system's may be small, or in memory."""
    folder = folder or Path(artifacts[0]).parent
    if model.family:
        require_extra()
    resources, opened = running.resources(), [open_artifact(Path(path)) for path in artifacts]
    if not model.family and any(one.runs_in_llama_cpp for one in opened):
        return _in_llama_cpp(opened, model, Path(text) if text else None, resources.threads, converter, folder)
    require_extra()
    if not model.checkpoint.config:
        model.language("evaluated")
    backend, restored = LazyBackend("cpu", Settings()).opened, []
    for artifact in opened:
        if artifact.only_ours:
            refuse_damaged(artifact, resources)
        restored.append(RestoredWeights(artifact, model, backend))
    from ..calibration.evaluation import compare_all

    with _scratch(folder) as scratch:
        return compare_all(
            restored, model, Path(text) if text else None, torch_device(running), Path(scratch), resources
        )


def _scratch(folder: Path) -> "TemporaryDirectory[str]":
    return TemporaryDirectory(prefix=".tensorroll-", dir=folder if os.access(folder, os.W_OK) else None)


def _in_llama_cpp(
    artifacts: Sequence[Artifact],
    model: Model,
    text: Path | None,
    threads: int,
    converter: str | Path | None,
    folder: Path,
) -> Evaluation:
    if others := [one.path for one in artifacts if not one.runs_in_llama_cpp]:
        raise InputError(f"{others[0]}: llama.cpp must run the GGUF files, and cannot run this; evaluate it apart")
    script = find_converter(model, converter) if lacks_family(model) else None
    if not script and model.converted is None:
        model.language("evaluated")
    require_program()
    with _scratch(folder) as scratch:
        source = (converted(model, script, Path(scratch, "source.gguf")) if script else model).checkpoint
        assert isinstance(source, GgufCheckpoint)
        return compare_in_llama_cpp(artifacts, source, text, threads, Path(scratch))
