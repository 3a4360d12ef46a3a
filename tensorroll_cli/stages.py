"""The stages of the one road, as functions: plan, build_ir, lower, run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from .backends import backend_name, kind_of, open_backend, owner_of, settled
from .backends.circuits.backend import SimulatorBackend
from .backends.cpu import CpuBackend
from .backends.protocol import Backend, Settings
from .calibration import require_extra
from .calibration.scores import Evaluation
from .checkpoint import Checkpoint, NoCheckpoint, Source
from .checkpoint.safetensors_file import is_container
from .documents import read_json
from .errors import InputError, TensorRollError
from .execution.record import Record, failure_path, record_path
from .execution.replay import NOTHING_TO_REPLAY, USUAL_BLOCKS, replay
from .execution.runner import Run
from .execution.verification import Verification, refuse_damaged, verify_artifact
from .files import check_output
from .formats.codec import Codec
from .ir import restoring
from .ir.compiler import compile_plan
from .ir.lowering import lower_ir
from .ir.ops import Ir
from .ir.program import HEADER, MANIFEST, Manifest, Program
from .ir.qir import with_qir
from .observer import note
from .planning import statistics
from .planning.document import Plan
from .planning.planner import make_plans
from .planning.request import Budget, PlanOptions, output_paths
from .planning.roll.planner import RollPlanner
from .sizes import TIME_LIMIT_SECONDS
from .targets import implied_target, open_model, target_for, usual_target
from .targets.gguf.container import read_header
from .targets.model import Model as TargetModel
from .targets.model import TargetOptions
from .targets.roll.container import Container, RollWeights

__all__ = ["Budget", "PlanOptions", "TensorRollError"]

Model = str | Path | Checkpoint


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    backend: str = "auto"
    device: int | None = None
    """Which GPU. Naming one makes `auto` mean cuda."""
    threads: int | None = None
    """All usable cores if None."""
    simulator: str | None = None
    """Naming one makes `auto` mean the back end that has it."""
    time_limit: float = TIME_LIMIT_SECONDS
    """A simulation that is estimated to take more seconds than this is refused."""

    def __post_init__(self) -> None:
        name = backend_name(self.backend)
        if self.simulator is not None:
            if name not in ("auto", owner := owner_of(self.simulator)):
                raise InputError(
                    f"--simulator {self.simulator} is for --backend {owner}, not {name}; change one of them"
                )
            name = owner
        if not self.time_limit > 0:
            raise InputError(f"--time-limit {self.time_limit:g}: give a number of seconds above 0, or inf")
        if self.device is not None and self.device < 0:
            raise InputError(f"--device {self.device}: devices are numbered from 0")
        if self.device is not None and name == "cudaq":
            raise InputError("--device is for --backend cuda; pick CUDA-Q's GPU with CUDA_VISIBLE_DEVICES")
        if self.device is not None and name not in ("auto", "cuda"):
            raise InputError(f"--device picks a GPU, which --backend {name} does not use; leave one of them out")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"--threads {self.threads}: give 1 or more")

    @property
    def settings(self) -> Settings:
        return Settings(self.device, self.simulator, self.threads, self.time_limit)


def _open(running: RunOptions) -> Backend:
    return open_backend(settled(running.backend, running.settings), running.settings)


def _open_to_measure(running: RunOptions) -> Backend:
    if isinstance(backend := _open(running), SimulatorBackend):
        note(f"measuring on cpu, whose butterfly computes the gates that {backend.name} simulates")
        return CpuBackend()
    return backend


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


def plan_ladder(model: Model, budgets: Sequence[Budget], options: PlanOptions, running: RunOptions) -> list[Plan]:
    backend = _open_to_measure(running)
    checkpoint = open_checkpoint(model, revision=options.revision)
    if target_for(Path(), options.target or usual_target(checkpoint)) == "roll":
        return RollPlanner(checkpoint, options, backend, running.threads).plans(budgets)
    return make_plans(checkpoint, budgets, options, backend.losses, running.threads)


def plan(model: Model, budget: Budget, options: PlanOptions | None = None, running: RunOptions | None = None) -> Plan:
    """Measures a checkpoint and decides what each tensor becomes. Save the result with `.write(path)`."""
    return plan_ladder(model, [budget], options or PlanOptions(), running or RunOptions())[0]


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
    if isinstance(work, str | Path):
        read, work = [Path(work), Path(work, MANIFEST), Path(work, HEADER)], read_stage(work)
    document = work.manifest.ir if isinstance(work, Program) else work
    checkpoint = open_checkpoint(model, document.source)
    if (
        isinstance(work, Program)
        and (ir := work.manifest.open_ir)
        and implied_target(output) not in (None, work.manifest.target)
    ):
        _check_backend(work.manifest, running)
        work = lower_ir(ir, checkpoint, work.manifest.backend, implied_target(output))
    target = work.manifest.target if isinstance(work, Program) else document.target
    target = target_for(output, target) if target else implied_target(output)
    _check_artifact(output, [*read, *checkpoint.files(), *document.guide_files.paths])

    if isinstance(work, Plan):
        work = compile_plan(work, checkpoint, target)
    if isinstance(work, Ir):
        work = lower_ir(work, checkpoint, settled(running.backend, running.settings), target)
    _check_backend(work.manifest, running)
    return Run(work, checkpoint, output, running.settings, running.threads).execute()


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

    def planned(options: PlanOptions) -> list[Plan]:
        try:
            return plan_ladder(checkpoint, budgets, options, running)
        except TensorRollError as error:
            for path in () if isinstance(error, InputError) else outputs:
                backend = settled(running.backend, running.settings)
                Record.unplanned(target, checkpoint.source, backend, str(error)).write(failure_path(path))
            raise

    with ExitStack() as scratch:
        if calibrated or text:
            planned(options)  # Takes seconds, and finds any fault in the request.
            outputs[0].parent.mkdir(parents=True, exist_ok=True)
            folder = scratch.enter_context(
                TemporaryDirectory(prefix=f"{outputs[0].name}.stats-", dir=outputs[0].parent)
            )
            options = replace(options, stats=Path(folder, "stats"))
            calibrate(checkpoint, Path(folder, "stats"), text, running=running)
        return [run(one, path, checkpoint, running) for one, path in zip(planned(options), outputs, strict=True)]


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
    opened = _language_model(checkpoint)
    from .calibration.calibrate import write_statistics

    return write_statistics(checkpoint, opened, output, text, (running or RunOptions()).threads)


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
    opened, backend = _language_model(checkpoint), _open_to_measure(running)

    def weights_of(path: Path) -> GgufWeights | RollWeights:
        if not is_container(path):
            return GgufWeights(path, opened.slots, backend.decode)
        refuse_damaged(path, running.threads)
        return RollWeights(Container(path), list(opened.slots), Codec(backend))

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
    refuse_damaged(artifact, running.threads)
    if is_container(artifact):
        ir, stored = restoring.from_container(Container(artifact))
    else:
        ir, stored = restoring.from_gguf(artifact, read_header(artifact))
    program = lower_ir(ir, stored, settled(running.backend, running.settings))
    return Run(program, stored, output, running.settings, running.threads).execute()


def _check_artifact(output: Path, inputs: Sequence[Path]) -> None:
    check_output(output, inputs)
    for path in (record_path(output), failure_path(output)):
        check_output(path, inputs)


def _check_backend(manifest: Manifest, running: RunOptions) -> None:
    if backend_name(running.backend) == "auto" and running.device is None and running.simulator is None:
        return
    if (asked := settled(running.backend, running.settings)) != manifest.backend:
        raise InputError(f"the program was lowered for {manifest.backend}, not {asked}; run `lower` again")
