"""From a plan, an IR or a program to an artifact."""

from pathlib import Path

from ..backends import backend_name, settled
from ..execution.options import RunOptions, working
from ..execution.output import Output
from ..execution.record import Planned, Record
from ..execution.runner import Run
from ..ir.compiler import compile_plan, target_of_plan
from ..ir.lowering import lower_ir, target_of_ir
from ..ir.ops import Ir
from ..ir.program import HEADER, MANIFEST, Program
from ..ir.work import backend_for
from ..models import Model
from ..planning.document import Plan
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..statistics import Statistics
from ..targets import implied_target, target_for, target_named
from ..targets.target import Target
from .inputs import AnyModel, files_of, open_model, read_stage


def run(
    work: Plan | Ir | Program | str | Path,
    output: str | Path,
    model: AnyModel | None = None,
    running: RunOptions | None = None,
) -> Record:
    """Takes a plan, an IR or a program the rest of the way. Writes the artifact and, beside it, the record."""
    running = running or RunOptions()
    resources, read = running.resources(), []
    if isinstance(work, str | Path):
        read, work = [Path(work), Path(work, MANIFEST), Path(work, HEADER)], read_stage(work)
    document, named = (work.manifest.ir, work.manifest.target) if isinstance(work, Program) else (work, work.target)
    model, statistics_paths = open_model(model, document.source), document.guide_files.paths
    inputs = [*read, *model.checkpoint.files(), *statistics_paths]
    place = Output(output, target_named(named) if named else None, inputs, running.force)
    with working(running, files_of(model, *statistics_paths), [place.path], resources=resources) as (resources,):
        if isinstance(work, Program):
            return Run(_suited(work, model, place.path, running), model, place, running.settings, resources).execute()
        implied = target_for(place.path, named) if named else implied_target(place.path)
        if isinstance(work, Plan):
            return run_plan(work, target_of_plan(work, model, implied), place, running, resources)
        return prepared_run(work, target_of_ir(work, model, implied), place, running, resources).execute()


def run_plan(
    plan: Plan,
    target: Target,
    output: Output,
    running: RunOptions,
    resources: Resources,
    statistics: Statistics | None = None,
) -> Record:
    """Compiles, lowers and executes. `statistics` are those that the plan was made with, if they are still open."""
    target = target.with_options(plan.target_options)
    ir = compile_plan(plan, target, resources)
    return prepared_run(ir, target, output, running, resources, statistics).execute(Planned.of(plan, ir))


def prepared_run(
    ir: Ir,
    target: Target,
    output: Output,
    running: RunOptions,
    resources: Resources,
    statistics: Statistics | None = None,
) -> Run:
    """Picks a back end and lowers the IR to it. Nothing is written until the run is executed."""
    workers_choose = bool(running.cluster) and backend_name(running.backend) == "auto" and running.device is None
    backend = "cpu" if workers_choose else backend_for(ir, target.model, running.backend, running.settings)
    program = lower_ir(ir, target, backend)
    return Run(program, target.model, output, running.settings, resources, workers_choose, statistics)


def _suited(program: Program, model: Model, output: Path, running: RunOptions) -> Program:
    """One whose IR named no target is lowered again for an output of another kind."""
    manifest, implied = program.manifest, implied_target(output)
    asked = backend_name(running.backend) != "auto" or running.device is not None or running.simulator is not None
    backend = settled(running.backend, running.settings) if asked else manifest.backend
    if backend != manifest.backend:
        raise InputError(f"the program was lowered for {manifest.backend}, not {backend}; run `lower` again")
    ir = manifest.open_ir
    if ir and implied and implied.name != manifest.target:
        return lower_ir(ir, target_of_ir(ir, model, implied), manifest.backend)
    target_for(output, manifest.target)
    return program
