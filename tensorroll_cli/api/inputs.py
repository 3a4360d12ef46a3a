"""What the stages are given: checkpoints, documents and back ends."""

from collections.abc import Callable
from pathlib import Path

from ..backends.circuits.backend import SimulatorBackend
from ..backends.lazy import LazyBackend
from ..backends.protocol import Settings, Work
from ..execution.options import RunOptions
from ..ir.ops import Ir
from ..ir.program import MANIFEST, Program
from ..models import Model
from ..planning.document import Plan
from ..runtime.documents import read_json
from ..runtime.errors import InputError
from ..runtime.observer import note
from ..sources import open_checkpoint, reopen
from ..sources.checkpoint import GivenTensors
from ..sources.location import Source

AnyModel = str | Path | Model


def open_model(
    model: AnyModel | None, source: Source | None = None, revision: str | None = None, lora: str | Path | None = None
) -> Model:
    """`model` if there is one, else the checkpoint that a document names; with the document's adapter, either way."""
    if isinstance(model, Model):
        return model
    if source:
        return Model(reopen(source, model))
    return Model(GivenTensors() if model is None else open_checkpoint(model, revision, lora))


def files_of(model: Model, *others: Path) -> Callable[[], list[Path]]:
    """Those that will be read. Asking for them fetches the weights."""
    return lambda: sorted({*(tensor.path for tensor in model.tensors.values()), *model.checkpoint.files(), *others})


def read_stage(path: str | Path) -> Plan | Ir | Program:
    """A plan, an IR or a program, told apart by content."""
    path = Path(path)
    if path.is_dir():
        if not (path / MANIFEST).exists():
            raise InputError(
                f"{path}: no {MANIFEST} here; give a folder that `lower` wrote, or `quantize` a checkpoint"
            )
        return Program.read(path)
    keys = read_json(path)
    if "program_version" in keys:
        return Program.read(path.parent)
    if "trace_version" in keys:
        raise InputError(f"{path}: it is a gate trace; give the program's folder")
    if "record_version" in keys:
        raise InputError(f"{path}: it is the record of a run; give a plan, an IR or a program's folder")
    return Ir.read(path) if "ir_version" in keys or "ops" in keys else Plan.read(path)


def backend_to_measure(running: RunOptions, work: Work) -> LazyBackend:
    backend = LazyBackend(running.backend, running.settings, work)
    if not running.cluster and isinstance(backend.opened, SimulatorBackend):
        note(f"measuring on cpu, whose butterfly computes the gates that {backend.opened.name} simulates")
        return LazyBackend("cpu", Settings())
    return backend
