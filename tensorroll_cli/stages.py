"""The stages of the one road, as functions: plan, build_ir, lower, run."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from . import jobs, memory, parallel
from .backends import backend_name, kind_of, open_backend, settled
from .backends.circuits.backend import SimulatorBackend
from .backends.portable import Portable
from .backends.protocol import Backend, Settings
from .calibration import TORCH_BYTES, require_extra
from .calibration.scores import Evaluation
from .checkpoint import Checkpoint, NoCheckpoint, Source
from .checkpoint.safetensors_file import is_container
from .documents import read_json
from .errors import InputError, TensorRollError
from .execution.options import RunOptions, working
from .execution.record import Record, failure_path, record_path
from .execution.replay import NOTHING_TO_REPLAY, USUAL_BLOCKS, replay
from .execution.runner import Run
from .execution.verification import Verification, refuse_damaged, verify_artifact
from .files import check_document_output, check_output, check_space, partial_of
from .formats import any_format
from .formats.codec import Codec
from .ir import restoring
from .ir.compiler import compile_plan
from .ir.lowering import lower_ir
from .ir.ops import Ir
from .ir.program import HEADER, MANIFEST, Manifest, Program
from .ir.qir import with_qir
from .memory import Need
from .observer import note
from .planning import statistics
from .planning.document import Plan
from .planning.planner import make_plans
from .planning.request import Budget, PlanOptions, output_paths
from .planning.roll.planner import RollPlanner
from .targets import implied_target, open_model, target_for, usual_target
from .targets.gguf.container import read_header
from .targets.model import Model as TargetModel
from .targets.model import TargetOptions
from .targets.roll.container import Container, RollWeights

if TYPE_CHECKING:
    from .calibration.calibrate import Calibration

__all__ = ["Budget", "PlanOptions", "RunOptions", "TensorRollError"]

Model = str | Path | Checkpoint


def _open(running: RunOptions) -> Backend:
    return open_backend(settled(running.backend, running.settings), running.settings)


def _to_measure(running: RunOptions) -> Portable:
    backend = Portable(running.backend, running.settings)
    if not running.cluster and isinstance(backend.opened, SimulatorBackend):
        note(f"measuring on cpu, whose butterfly computes the gates that {backend.opened.name} simulates")
        return Portable("cpu", Settings())
    return backend


def _files(checkpoint: Checkpoint, *others: Path) -> Callable[[], list[Path]]:
    """Those that will be read. Asking for them fetches the weights."""
    return lambda: sorted({*(tensor.path for tensor in checkpoint.tensors.values()), *checkpoint.files(), *others})


def open_checkpoint(model: Model | None, source: Source | None = None, revision: str | None = None) -> Checkpoint:
    """`model` if there is one, else the checkpoint that a document names."""
    if isinstance(model, Checkpoint):
        return model
    if model is not None:
        return Checkpoint(model, revision)
    if source is None:
        return NoCheckpoint()
    if not source.hub_revision and not Path(source.model).exists():
        raise InputError(f"{source.model}: the checkpoint is no longer there; give its new place with --model")
    return Checkpoint(source.model, source.hub_revision)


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


def _plans(
    checkpoint: Checkpoint,
    budgets: Sequence[Budget],
    options: PlanOptions,
    running: RunOptions,
    outputs: Sequence[Path] = (),
    calibrating: Need | None = None,
) -> list[Plan]:
    def foresee(largest: Callable[[bool], Need], later: int) -> None:
        need = largest(bool(calibrating or options.stats))
        if workers := jobs.cluster.get():
            workers.require(need)
        need = Need(0) if workers else need
        if calibrating:  # What torch has taken, it keeps.
            need, later = parallel.largest([need, calibrating]), later + TORCH_BYTES
        memory.current().require(need, later)
        if outputs:
            sizes = [_about_least_bytes(checkpoint, budget) for budget in budgets]
            check_space(outputs[0], sum(sizes), [*outputs[1:], *map(partial_of, outputs[1:])])

    backend = _to_measure(running)
    if target_for(Path(), options.target or usual_target(checkpoint)) == "roll":
        return RollPlanner(checkpoint, options, backend, running.threads, foresee).plans(budgets)
    return make_plans(checkpoint, budgets, options, backend.losses, running.threads, foresee)


def _about_least_bytes(checkpoint: Checkpoint, budget: Budget) -> int:
    """Before anything is read. The largest tensor is left out, as it may be a tied copy."""
    tensors = sorted((one for one in checkpoint.tensors.values() if one.numeric), key=lambda one: one.bytes)[:-1]
    weights = sum(math.prod(one.shape) for one in tensors)
    wanted = int(any_format(budget.type).bits * weights / 8) if budget.type else budget.limit(weights)
    return min(wanted or 0, sum(one.bytes for one in tensors))


def write_plans(
    model: Model, output: str | Path, budgets: Sequence[Budget], options: PlanOptions, running: RunOptions
) -> list[Plan]:
    """Unlike `plan`, it can be resumed."""
    paths, checkpoint = output_paths(output, budgets), open_checkpoint(model, revision=options.revision)
    for path in paths:
        check_document_output(path, [*checkpoint.files(), *options.guide_files.paths])
    with working(running, _files(checkpoint, *options.guide_files.paths), paths, _asked(budgets, options)):
        plans = _plans(checkpoint, budgets, options, running)
        for path, made in zip(paths, plans, strict=True):
            made.write(path)
    return plans


def _asked(budgets: Sequence[Budget], options: PlanOptions) -> dict[str, str]:
    """The settings that decide the bytes."""
    flags = {
        f"--{name.replace('_', '-')}": str(value)
        for name, value in vars(options).items()
        if value not in (None, (), [])
    }
    return flags | {"the budget": " ".join(map(str, budgets))}


def plan(model: Model, budget: Budget, options: PlanOptions | None = None, running: RunOptions | None = None) -> Plan:
    """Measures a checkpoint and decides what each tensor becomes. Save the result with `.write(path)`."""
    options, running = options or PlanOptions(), running or RunOptions()
    checkpoint = open_checkpoint(model, revision=options.revision)
    with working(running, _files(checkpoint, *options.guide_files.paths)):
        return _plans(checkpoint, [budget], options, running)[0]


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
    output, running, read = Path(output), running or RunOptions(), []
    with memory.capped(running.memory_bytes):
        if isinstance(work, str | Path):
            read, work = [Path(work), Path(work, MANIFEST), Path(work, HEADER)], read_stage(work)
        document = work.manifest.ir if isinstance(work, Program) else work
        checkpoint, guides = open_checkpoint(model, document.source), document.guide_files.paths
        _check_artifact(output, [*read, *checkpoint.files(), *guides])
        with working(running, _files(checkpoint, *guides), [output]):
            return _run(work, output, checkpoint, running)


def _run(work: Plan | Ir | Program, output: Path, checkpoint: Checkpoint, running: RunOptions) -> Record:
    if (
        isinstance(work, Program)
        and (ir := work.manifest.open_ir)
        and implied_target(output) not in (None, work.manifest.target)
    ):
        _check_backend(work.manifest, running)
        work = lower_ir(ir, checkpoint, work.manifest.backend, implied_target(output))
    target = work.manifest.target if isinstance(work, Program) else work.target
    target = target_for(output, target) if target else implied_target(output)
    if isinstance(work, Plan):
        work = compile_plan(work, checkpoint, target)
    if isinstance(work, Ir):
        return _lowered(work, checkpoint, output, target, running).execute()
    _check_backend(work.manifest, running)
    return Run(work, checkpoint, output, running.settings).execute()


def _lowered(ir: Ir, checkpoint: Checkpoint, output: Path, target: str | None, running: RunOptions) -> Run:
    """On a cluster, `auto` is for each worker to settle."""
    roaming = bool(running.cluster) and backend_name(running.backend) == "auto" and running.device is None
    program = lower_ir(ir, checkpoint, "cpu" if roaming else settled(running.backend, running.settings), target)
    return Run(program, checkpoint, output, running.settings, roaming)


def quantize(
    model: Model,
    output: str | Path,
    budgets: Budget | Sequence[Budget],
    options: PlanOptions | None = None,
    running: RunOptions | None = None,
    *,
    calibrated: bool = False,
    text: str | Path | None = None,
) -> list[Record]:
    """All four stages, for each budget; `{budget}` in the output's name stands for it.

    With `calibrated` or a `text`, `calibrate` runs first, and its statistics are not kept.
    """
    budgets = [budgets] if isinstance(budgets, Budget) else budgets
    options, running, outputs = options or PlanOptions(), running or RunOptions(), output_paths(output, budgets)
    options = replace(options, target=(target := target_for(outputs[0], options.target)))
    if calibrated or text:
        if options.stats or options.imatrix:
            raise InputError(
                "--calibrate and --text measure afresh; leave them out, or leave out --stats and --imatrix"
            )
        require_extra()
    checkpoint = open_checkpoint(model, revision=options.revision)
    for path in outputs:
        _check_artifact(path, [*checkpoint.files(), *options.guide_files.paths, *([Path(text)] if text else [])])

    @contextmanager
    def recording_failure() -> Iterator[None]:
        try:
            yield
        except TensorRollError as error:
            for path in () if isinstance(error, InputError) else outputs:
                backend = settled(running.backend, running.settings)
                with suppress(OSError):
                    Record.unplanned(target, checkpoint.source, backend, str(error)).write(failure_path(path))
            raise

    asked = _asked(budgets, options) | ({"--text": str(text)} if calibrated or text else {})
    with working(running, _files(checkpoint, *options.guide_files.paths), outputs, asked) as journals:
        with recording_failure():
            if calibrated or text:
                calibration = _calibration(checkpoint, text, running)
                _plans(checkpoint, budgets, options, running, outputs, calibration.need)  # It finds any fault in them.
                options = replace(options, stats=(stats := journals[0].folder / "model.stats"))
                calibration.write(stats, journals[0])
            plans = _plans(checkpoint, budgets, options, running, outputs)
        records = []
        for own in journals:
            with own.in_use():
                records.append(_run(plans.pop(0), own.output, checkpoint, running))
        return records


def calibrate(
    model: Model,
    output: str | Path,
    text: str | Path | None = None,
    revision: str | None = None,
    running: RunOptions | None = None,
) -> statistics.Manifest:
    """Writes the statistics file that `PlanOptions.stats` takes. Without a text file, the model writes its own."""
    require_extra()
    output, text, checkpoint = Path(output), Path(text) if text else None, open_checkpoint(model, revision=revision)
    if output.suffix.lower() == ".gguf":
        raise InputError(f"{output}: this command writes statistics, not a model; end the name in .stats")
    check_output(output, [*checkpoint.files(), *([text] if text else [])])
    with working(running := running or RunOptions(), _files(checkpoint), [output]) as (journal,):
        return _calibration(checkpoint, text, running).write(output, journal)


def _calibration(checkpoint: Checkpoint, text: str | Path | None, running: RunOptions) -> "Calibration":
    opened = _language_model(checkpoint)
    from .calibration.calibrate import Calibration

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
    from .targets.gguf.weights import GgufWeights

    if not artifacts or isinstance(artifacts, str):
        raise InputError("give a list of one or more artifacts to evaluate")
    running, checkpoint = running or RunOptions(), open_checkpoint(against, revision=revision)
    opened, backend = _language_model(checkpoint), _to_measure(running).opened

    def weights_of(path: Path) -> GgufWeights | RollWeights:
        if not is_container(path):
            return GgufWeights(path, opened.slots, backend.decode)
        refuse_damaged(path, running.threads)
        return RollWeights(Container(path), list(opened.slots), Codec(backend))

    with memory.capped(running.memory_bytes):
        weights = [weights_of(Path(path)) for path in artifacts]
        from .calibration.evaluation import compare_all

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
    with working(running, lambda: [artifact]):
        found, name = verify_artifact(artifact, running.threads), backend_name(running.backend)
        if not found.ok or not (blocks or running.simulator or (name != "auto" and kind_of(name).simulators)):
            return found
        if not is_container(artifact):
            raise InputError(f"{artifact}: {NOTHING_TO_REPLAY}")
        done, problems = replay(Container(artifact), _open(running), blocks or USUAL_BLOCKS)
    return found.model_copy(update={"ok": not problems, "problems": tuple(problems), "replay": done})


def restore(artifact: str | Path, output: str | Path, running: RunOptions | None = None) -> Record:
    """Writes a container's tensors, or our GGUF file's, as plain safetensors with their names, shapes and dtypes."""
    artifact, output, running = Path(artifact), Path(output), running or RunOptions()
    if output.suffix.lower() in (".gguf", ".json"):
        raise InputError(f"{output}: this command writes safetensors; end the name in .safetensors")
    _check_artifact(output, [artifact])
    with working(running, lambda: [artifact.absolute()], [output]):
        refuse_damaged(artifact, running.threads, header_only=True)
        if is_container(artifact):
            ir, stored = restoring.from_container(Container(artifact))
        else:
            ir, stored = restoring.from_gguf(artifact, read_header(artifact))
        ready = _lowered(ir, stored, output, None, running)
        refuse_damaged(artifact, running.threads)
        return ready.execute()


def _check_artifact(output: Path, inputs: Sequence[Path]) -> None:
    check_output(output, inputs)
    for path in (record_path(output), failure_path(output)):
        check_output(path, inputs)


def _check_backend(manifest: Manifest, running: RunOptions) -> None:
    if backend_name(running.backend) == "auto" and running.device is None and running.simulator is None:
        return
    if (asked := settled(running.backend, running.settings)) != manifest.backend:
        raise InputError(f"the program was lowered for {manifest.backend}, not {asked}; run `lower` again")
