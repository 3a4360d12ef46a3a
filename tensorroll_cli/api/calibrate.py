"""From a checkpoint to its statistics."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..calibration import require_extra
from ..execution.options import RunOptions, working
from ..models import Model
from ..planning.statistics import Manifest
from ..runtime.errors import InputError
from ..runtime.files import check_output, file_named
from ..runtime.jobs import Resources
from .inputs import AnyModel, files_of, open_model

if TYPE_CHECKING:
    from ..calibration.calibrate import Calibration


def calibrate(
    model: AnyModel,
    output: str | Path,
    text: str | Path | None = None,
    revision: str | None = None,
    running: RunOptions | None = None,
) -> Manifest:
    """Writes the statistics file that `PlanOptions.stats` takes. Without a text file, the model writes its own."""
    require_extra()
    output, model = file_named(output), open_model(model, revision=revision)
    if output.suffix.lower() == ".gguf":
        raise InputError(f"{output}: this command writes statistics, not a model; end the name in .stats")
    check_output(output, [*model.checkpoint.files(), *([Path(text)] if text else [])])
    with working(running or RunOptions(), files_of(model), [output]) as (resources,):
        return calibration_of(model, text, resources).write(output)


def calibration_of(model: Model, text: str | Path | None, resources: Resources) -> "Calibration":
    if model.converted is not None:
        raise InputError(
            f"{model.source.model}: a GGUF file cannot be calibrated; run `tensorroll calibrate CHECKPOINT -o "
            "model.stats` on the checkpoint that it was converted from and give --stats model.stats, or give --imatrix"
        )
    from ..calibration.calibrate import Calibration

    return Calibration(model, Path(text) if text else None, resources)
