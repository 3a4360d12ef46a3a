"""From a checkpoint to its statistics."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..calibration import require_extra
from ..execution.options import RunOptions, working
from ..planning import statistics
from ..runtime.errors import InputError
from ..runtime.files import check_output, file_named
from ..sources import Checkpoint
from ..targets import open_model
from ..targets.model import Model as TargetModel
from ..targets.model import TargetOptions
from .inputs import Model, files_of, open_checkpoint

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
    opened = language_model(checkpoint)
    from ..calibration.calibrate import Calibration

    return Calibration(checkpoint, opened, Path(text) if text else None, running.threads)


def language_model(checkpoint: Checkpoint) -> TargetModel:
    return open_model("gguf", checkpoint, checkpoint.source, TargetOptions())
