"""From a plan to an artifact, and from an artifact back to plain weights."""

from collections.abc import Sequence
from pathlib import Path

from .. import memory
from ..backends import backend_name, kind_of, settled
from ..backends.protocol import Settings
from ..checkpoint import Checkpoint
from ..errors import InputError
from ..execution.destination import check_folder
from ..execution.options import RunOptions, working
from ..execution.record import Planned, Record, failure_path, record_path
from ..execution.runner import Run
from ..execution.verification import refuse_damaged
from ..files import check_output, file_named
from ..ir import restoring
from ..ir.compiler import compile_plan
from ..ir.lowering import lower_ir
from ..ir.ops import Ir
from ..ir.program import HEADER, MANIFEST, Manifest, Program
from ..ir.qir import with_qir
from ..planning.document import Plan
from ..targets import COMPRESSED, implied_target, target_for, target_named
from ..targets.artifacts import locate
from ..targets.gguf.splits import read_whole
from ..targets.roll.container import Container
from .inputs import Model, files_of, open_checkpoint, read_stage


def build_ir(plan: Plan | str | Path, model: Model | None = None) -> Ir:
    """Compiles a plan, or a plan's file, to ops that name no back end."""
    plan = plan if isinstance(plan, Plan) else Plan.read(plan)
    return compile_plan(plan, open_checkpoint(model, plan.source))


def lower(ir: Ir | str | Path, backend: str = "auto", model: Model | None = None) -> Program:
    """Places ops on a back end and fixes every offset in the artifact."""
    kind_of(backend := settled(backend, Settings()))
    ir = ir if isinstance(ir, Ir) else Ir.read(ir)
    return with_qir(lower_ir(ir, open_checkpoint(model, ir.source), backend))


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
        checkpoint, guides = open_checkpoint(model, document.source), document.guide_files.paths
        target = work.manifest.target if isinstance(work, Program) else work.target
        output = artifact_named(output, target)
        check_artifact(output, [*read, *checkpoint.files(), *guides], target)
        with working(running, files_of(checkpoint, *guides), [output]):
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
        return _lowered(work, checkpoint, output, target, running).execute(planned)
    _check_backend(work.manifest, running)
    return Run(work, checkpoint, output, running.settings).execute()


def _lowered(ir: Ir, checkpoint: Checkpoint, output: Path, target: str | None, running: RunOptions) -> Run:
    """On a cluster, `auto` is for each worker to settle."""
    roaming = bool(running.cluster) and backend_name(running.backend) == "auto" and running.device is None
    program = lower_ir(ir, checkpoint, "cpu" if roaming else settled(running.backend, running.settings), target)
    return Run(program, checkpoint, output, running.settings, roaming)


def restore(artifact: str | Path, output: str | Path, running: RunOptions | None = None) -> Record:
    """Writes the tensors of any artifact of ours as plain safetensors with their names, shapes and dtypes."""
    output, running = file_named(output), running or RunOptions()
    if output.suffix.lower() in (".gguf", ".json"):
        raise InputError(f"{output}: this command writes safetensors; end the name in .safetensors")
    artifact, files = (found := locate(Path(artifact)).whole()).path, found.files
    check_artifact(output, files)
    with working(running, lambda: [path.absolute() for path in files], [output]):
        refuse_damaged(artifact, running.threads, header_only=True)
        if found.target == "roll":
            ir, stored = restoring.from_container(Container(artifact))
        elif found.target == COMPRESSED:
            ir, stored = restoring.from_folder(artifact, files)
        else:
            ir, stored = restoring.from_gguf(artifact, read_whole(artifact))
        ready = _lowered(ir, stored, output, None, running)
        refuse_damaged(artifact, running.threads)
        return ready.execute()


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
