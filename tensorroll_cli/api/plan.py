"""From a checkpoint to plans."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from ..calibration import TORCH_BYTES
from ..execution.options import RunOptions, working
from ..formats import format_named
from ..planning.document import Plan
from ..planning.planner import make_plans
from ..planning.request import Budget, PlanOptions, output_paths
from ..planning.roll.planner import RollPlanner
from ..runtime import jobs, memory, parallel
from ..runtime.files import check_document_output, check_space, file_named, partial_of
from ..runtime.memory import Footprint
from ..sources import Checkpoint
from ..targets import target_for, usual_target
from .inputs import Model, backend_to_measure, files_of, open_checkpoint

_LATER_STAGES_BYTES = 12 << 20
"""Their code and their documents' validators, which come as they are first used."""


def plan(model: Model, budget: Budget, options: PlanOptions | None = None, running: RunOptions | None = None) -> Plan:
    """Measures a checkpoint and decides what each tensor becomes. Save the result with `.write(path)`."""
    options, running = options or PlanOptions(), running or RunOptions()
    checkpoint = open_checkpoint(model, revision=options.revision)
    with working(running, files_of(checkpoint, *options.guide_files.paths)):
        return plans_for(checkpoint, [budget], options, running)[0]


def write_plans(
    model: Model, output: str | Path, budgets: Sequence[Budget], options: PlanOptions, running: RunOptions
) -> list[Plan]:
    """Unlike `plan`, it can be resumed."""
    paths, checkpoint = output_paths(file_named(output), budgets), open_checkpoint(model, revision=options.revision)
    for path in paths:
        check_document_output(path, [*checkpoint.files(), *options.guide_files.paths])
    with working(running, files_of(checkpoint, *options.guide_files.paths), paths, settings_of(budgets, options)):
        plans = plans_for(checkpoint, budgets, options, running)
        for path, made in zip(paths, plans, strict=True):
            made.write(path)
    return plans


def plans_for(
    checkpoint: Checkpoint,
    budgets: Sequence[Budget],
    options: PlanOptions,
    running: RunOptions,
    outputs: Sequence[Path] = (),
    calibrating: Footprint | None = None,
) -> list[Plan]:
    def foresee(largest: Callable[[bool], Footprint], later: int) -> None:
        footprint = largest(bool(calibrating or options.stats))
        if workers := jobs.cluster.get():
            workers.require(Footprint(footprint.bytes + _LATER_STAGES_BYTES, footprint.what))
        footprint = Footprint(0) if workers else footprint
        if calibrating:  # What torch has taken, it keeps.
            footprint, later = parallel.largest([footprint, calibrating]), later + TORCH_BYTES
        memory.current().require(footprint, later + _LATER_STAGES_BYTES)
        if outputs:
            sizes = [_about_least_bytes(checkpoint, budget) for budget in budgets]
            check_space(outputs[0], sum(sizes), [*outputs[1:], *map(partial_of, outputs[1:])])

    backend = backend_to_measure(running)
    if (target := target_for(Path(), options.target or usual_target(checkpoint))) == "roll":
        return RollPlanner(checkpoint, options, backend, running.threads, foresee).plans(budgets)
    return make_plans(checkpoint, budgets, options, target, backend.losses, running.threads, foresee)


def _about_least_bytes(checkpoint: Checkpoint, budget: Budget) -> int:
    """Before anything is read. The largest tensor is left out, as it may be a tied copy."""
    tensors = sorted((one for one in checkpoint.tensors.values() if one.numeric), key=lambda one: one.bytes)[:-1]
    weights = sum(math.prod(one.shape) for one in tensors)
    wanted = int(format_named(budget.type).bits * weights / 8) if budget.type else budget.limit(weights)
    return min(wanted or 0, sum(one.bytes for one in tensors))


def settings_of(budgets: Sequence[Budget], options: PlanOptions) -> dict[str, str]:
    """The settings that decide what is measured."""
    flags = {
        f"--{name.replace('_', '-')}": str(value)
        for name, value in vars(options).items()
        if value not in (None, (), []) and name not in ("metadata", "split_size")
    }
    return flags | {"the budget": " ".join(map(str, budgets))}
