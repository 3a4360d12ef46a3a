"""Calibration, evaluation and verification."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import memory
from ..backends import backend_name, kind_of, open_backend, settled
from ..backends.protocol import Backend
from ..calibration import require_extra
from ..calibration.scores import Evaluation
from ..checkpoint import Checkpoint
from ..checkpoint.safetensors_file import is_container
from ..errors import InputError
from ..execution.options import RunOptions, working
from ..execution.replay import NOTHING_TO_REPLAY, USUAL_BLOCKS, replay
from ..execution.verification import Verification, refuse_damaged, verify_artifact
from ..files import check_output, file_named
from ..formats.codec import Codec
from ..planning import statistics
from ..targets import COMPRESSED, open_model
from ..targets.artifacts import locate
from ..targets.compressed.folder import FolderWeights
from ..targets.model import Model as TargetModel
from ..targets.model import TargetOptions
from ..targets.roll.container import Container, RollWeights
from .inputs import Model, backend_to_measure, files_of, open_checkpoint

if TYPE_CHECKING:
    from ..calibration.calibrate import Calibration


def calibrate(
    model: Model,
    output: str | Path,
    text: str | Path | None = None,
    revision: str | None = None,
    running: RunOptions | None = None,
) -> statistics.Manifest:
    """Writes the statistics file that `PlanOptions.stats` takes. Without a text file, the model writes its own."""
    require_extra()
    output, text, checkpoint = (
        file_named(output),
        Path(text) if text else None,
        open_checkpoint(model, revision=revision),
    )
    if output.suffix.lower() == ".gguf":
        raise InputError(f"{output}: this command writes statistics, not a model; end the name in .stats")
    check_output(output, [*checkpoint.files(), *([text] if text else [])])
    with working(running := running or RunOptions(), files_of(checkpoint), [output]) as (journal,):
        return calibration_of(checkpoint, text, running).write(output, journal)


def calibration_of(checkpoint: Checkpoint, text: str | Path | None, running: RunOptions) -> "Calibration":
    opened = _language_model(checkpoint)
    from ..calibration.calibrate import Calibration

    return Calibration(checkpoint, opened, Path(text) if text else None, running.threads)


def evaluate(
    artifacts: Sequence[str | Path],
    against: Model,
    text: str | Path | None = None,
    revision: str | None = None,
    running: RunOptions | None = None,
) -> Evaluation:
    """KL divergence, top-token agreement and perplexity of artifacts against the checkpoint they were made from."""
    require_extra()
    from ..targets.gguf.weights import GgufWeights

    if not artifacts or isinstance(artifacts, str):
        raise InputError("give a list of one or more artifacts to evaluate")
    running, checkpoint = running or RunOptions(), open_checkpoint(against, revision=revision)
    opened, backend = _language_model(checkpoint), backend_to_measure(running).opened

    def weights_of(path: Path) -> GgufWeights | RollWeights | FolderWeights:
        if (found := locate(path).whole()).target == COMPRESSED:
            return FolderWeights(found.path, opened.slots)
        if found.target == "gguf":
            return GgufWeights(path, opened.slots, backend.decode)
        refuse_damaged(path, running.threads)
        return RollWeights(Container(path), list(opened.slots), Codec(backend))

    with memory.capped(running.memory_bytes):
        weights = [weights_of(Path(path)) for path in artifacts]
        from ..calibration.evaluation import compare_all

        return compare_all(weights, checkpoint, opened, Path(text) if text else None, running.threads)


def _language_model(checkpoint: Checkpoint) -> TargetModel:
    return open_model("gguf", checkpoint, checkpoint.source, TargetOptions())


def verify(artifact: str | Path, running: RunOptions | None = None, *, blocks: int | None = None) -> Verification:
    """Compares an artifact with the checksums inside it and with its record; see `.ok` and `.problems`.

    With `blocks`, or a simulator's back end, sampled blocks of a container are also replayed through its gates.
    """
    artifact, running = Path(artifact), running or RunOptions()
    if blocks is not None and blocks < 1:
        raise InputError(f"--blocks {blocks}: give 1 or more")
    with working(running, lambda: locate(artifact).files):
        found, name = verify_artifact(artifact, running.threads), backend_name(running.backend)
        if not found.ok or not (blocks or running.simulator or (name != "auto" and kind_of(name).simulators)):
            return found
        if not is_container(artifact):
            raise InputError(f"{artifact}: {NOTHING_TO_REPLAY}")
        done, problems = replay(Container(artifact), _open(running), blocks or USUAL_BLOCKS)
    return found.model_copy(update={"ok": not problems, "problems": tuple(problems), "replay": done})


def _open(running: RunOptions) -> Backend:
    return open_backend(settled(running.backend, running.settings), running.settings)
