"""From a checkpoint to its statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends import backend_name
from ..backends.lazy import LazyBackend
from ..calibration import require_extra
from ..calibration.text_files import text_files
from ..execution.options import RunOptions, working
from ..models import Model
from ..runtime.claims import Claim, check_file_output
from ..runtime.errors import InputError, UnavailableError
from ..runtime.files import file_named, scratch_of
from ..runtime.jobs import Resources
from ..runtime.observer import warn
from ..statistics.file import StatisticsManifest, is_statistics
from .inputs import AnyModel, files_of, open_model

if TYPE_CHECKING:
    from ..calibration.calibrate import Calibration

Texts = str | Path | Sequence[str | Path] | None


@dataclass(frozen=True)
class CalibrationOptions:
    texts: Sequence[Path]
    """Without any, the model writes its own."""
    tokens: int | None

    @property
    def flags(self) -> dict[str, str]:
        return {"--text": " ".join(map(str, self.texts)), "--tokens": str(self.tokens)}


def calibrate(
    model: AnyModel,
    output: str | Path,
    text: Texts = None,
    revision: str | None = None,
    running: RunOptions | None = None,
    *,
    tokens: int | None = None,
    lora: str | Path | None = None,
) -> StatisticsManifest:
    """Writes the statistics file that `PlanOptions.stats` takes. Without text files, the model writes its own."""
    require_extra()
    output, model = file_named(output), open_model(model, revision=revision, lora=lora)
    if output.suffix.lower() == ".gguf":
        raise InputError(f"{output}: this command writes statistics, not a model; end the name in .stats")
    running = running or RunOptions()
    check_file_output(output, [*model.checkpoint.files(), *text_files(text_paths(text))])
    claim = Claim(is_statistics, running.force)
    claim.check([output])
    with working(running, files_of(model), [output]) as (resources,):
        calibration = calibration_of(model, CalibrationOptions(text_paths(text), tokens), running, resources)
        calibration.needs.check(resources, [scratch_of(output)])
        return calibration.write(output, resources, claim)


def text_paths(text: Texts) -> list[Path]:
    return list(dict.fromkeys(map(Path, [] if not text else [text] if isinstance(text, str | Path) else text)))


def torch_device(running: RunOptions) -> str:
    from ..calibration.devices import device_for

    name = backend_name(running.backend)
    device = device_for(name, running.device)
    if not device.startswith("cuda") and (name == "cuda" or running.device is not None):
        try:
            _ = LazyBackend("cuda", running.settings).opened
        except UnavailableError as error:
            remedy = "check `nvidia-smi` and that torch is a CUDA build, or give --backend cpu"
            raise UnavailableError(f"cuda was asked for, but torch sees no GPU; {remedy}") from error
        warn("this build of torch sees no GPU, so the model is run on the processor")
    return device


def calibration_of(model: Model, asked: CalibrationOptions, running: RunOptions, resources: Resources) -> "Calibration":
    if not model.runs_in_transformers:
        raise InputError(
            f"{model.source.model}: a GGUF file cannot be calibrated; run `tensorroll calibrate CHECKPOINT -o "
            "model.stats` on the checkpoint that it was converted from and give --stats model.stats, or give --imatrix"
        )
    from ..calibration.calibrate import Calibration

    return Calibration(model, asked.texts, asked.tokens, torch_device(running), resources)
