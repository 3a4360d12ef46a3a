"""From a plan, an IR or a program to an artifact."""

from collections.abc import Sequence
from pathlib import Path

from ..backends import backend_name, settled
from ..execution.destination import check_folder
from ..execution.options import RunOptions, working
from ..execution.record import Planned, Record, failure_path, record_path
from ..execution.runner import Run
from ..ir.compiler import compile_plan
from ..ir.lowering import lower_ir
from ..ir.ops import Ir
from ..ir.program import HEADER, MANIFEST, Manifest, Program
from ..planning.document import Plan
from ..runtime import memory
from ..runtime.errors import InputError
from ..runtime.files import check_output, file_named
from ..sources import Checkpoint
from ..targets import implied_target, target_for, target_named
from .inputs import Model, files_of, open_checkpoint, read_stage


def run(
    work: Plan | Ir | Program | str | Path,
    output: str | Path,
    model: Model | None = None,
    running: RunOptions | None = None,
) -> Record:
    """Takes a plan, an IR or a program the rest of the way. Writes the artifact and, beside it, the record."""
    running, read = running or RunOptions(), []
    with memory.capped(running.memory_bytes):
        if isinstance(work, str | Path):
            read, work = [Path(work), Path(work, MANIFEST), Path(work, HEADER)], read_stage(work)
        document = work.manifest.ir if isinstance(work, Program) else work
        checkpoint, importances = open_checkpoint(model, document.source), document.guide_files.paths
        target = work.manifest.target if isinstance(work, Program) else work.target
        output = artifact_named(output, target)
        check_artifact(output, [*read, *checkpoint.files(), *importances], target)
        with working(running, files_of(checkpoint, *importances), [output]):
            return run_in_journal(work, output, checkpoint, running)


def run_in_journal(work: Plan | Ir | Program, output: Path, checkpoint: Checkpoint, running: RunOptions) -> Record:
    if (
        isinstance(work, Program)
        and (ir := work.manifest.open_ir)
        and implied_target(output) not in (None, work.manifest.target)
    ):
        _check_backend(work.manifest, running)
        work = lower_ir(ir, checkpoint, work.manifest.backend, implied_target(output))
    target = work.manifest.target if isinstance(work, Program) else work.target
    target = target_for(output, target) if target else implied_target(output)
    planned = None
    if isinstance(work, Plan):
        compiled = compile_plan(work, checkpoint, target)
        planned = Planned.of(work, compiled)
        work = compiled
    if isinstance(work, Ir):
        return lowered(work, checkpoint, output, target, running).execute(planned)
    _check_backend(work.manifest, running)
    return Run(work, checkpoint, output, running.settings).execute()


def lowered(ir: Ir, checkpoint: Checkpoint, output: Path, target: str | None, running: RunOptions) -> Run:
    """On a cluster, `auto` is for each worker to settle."""
    roaming = bool(running.cluster) and backend_name(running.backend) == "auto" and running.device is None
    program = lower_ir(ir, checkpoint, "cpu" if roaming else settled(running.backend, running.settings), target)
    return Run(program, checkpoint, output, running.settings, roaming)


def artifact_named(output: str | Path, target: str | None) -> Path:
    return Path(output) if target and target_named(target).folder else file_named(output)


def check_artifact(output: Path, inputs: Sequence[Path], target: str | None = None) -> None:
    (check_folder if target and target_named(target).folder else check_output)(output, inputs)
    for path in (record_path(output), failure_path(output)):
        check_output(path, inputs)


def _check_backend(manifest: Manifest, running: RunOptions) -> None:
    if backend_name(running.backend) == "auto" and running.device is None and running.simulator is None:
        return
    if (asked := settled(running.backend, running.settings)) != manifest.backend:
        raise InputError(f"the program was lowered for {manifest.backend}, not {asked}; run `lower` again")
