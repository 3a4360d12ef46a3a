"""From a checkpoint to plans."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from ..backends.protocol import SAMPLE_FORMATS, Kind
from ..calibration import TORCH_BYTES
from ..execution.options import RunOptions, working
from ..formats import format_bits
from ..models import Model
from ..planning.document import Plan
from ..planning.measuring import sampled_weights
from ..planning.planner import FlatPlanner
from ..planning.request import Budget, PlanOptions, output_paths
from ..planning.roll.planner import RollPlanner
from ..runtime import parallel
from ..runtime.errors import InputError
from ..runtime.files import check_document_output, check_space, file_named, partial_of
from ..runtime.jobs import Resources
from ..runtime.memory import Footprint
from ..runtime.observer import note
from ..targets import target_for, usual_target
from ..targets.target import FlatTarget, Target, TreeTarget
from .budgets import plans_for, sized
from .converting import converted, find_converter, lacks_family
from .inputs import AnyModel, backend_to_measure, files_of, open_model

_LATER_STAGES_BYTES = 12 << 20
"""Their code and their documents' validators, which come as they are first used."""
_RUNG_SHARE = 2
"""Each further budget keeps a plan, and then a journal and a record: up to half the bookkeeping of one."""


def plan(
    model: AnyModel, budget: Budget, options: PlanOptions | None = None, running: RunOptions | None = None
) -> Plan:
    """Measures a checkpoint and decides what each tensor becomes. Save the result with `.write(path)`."""
    options, running = options or PlanOptions(), running or RunOptions()
    model = open_model(model, revision=options.revision, lora=options.lora)
    with working(running, files_of(model, *options.guide_files.paths)) as (resources,):
        target = open_target(model, options)
        return _plans(target, [budget], options, running, resources)[0]


def write_plans(
    model: AnyModel, output: str | Path, budgets: Sequence[Budget], options: PlanOptions, running: RunOptions
) -> list[Plan]:
    """Unlike `plan`, it can be resumed."""
    paths = output_paths(file_named(output), budgets)
    model = open_model(model, revision=options.revision, lora=options.lora)
    converted_path = paths[0].with_name(f"{paths[0].stem}.converted.gguf")
    for path in paths:
        check_document_output(path, [*model.checkpoint.files(), *options.guide_files.paths])
    with working(running, files_of(model, *options.guide_files.paths), paths, settings_of(budgets, options)) as each:
        target = open_target(model, options, each[0], converted_path)
        plans = _plans(target, budgets, options, running, each[0])
        for path, made in zip(paths, plans, strict=True):
            made.write(path)
    return plans


def _plans(
    target: Target, budgets: Sequence[Budget], options: PlanOptions, running: RunOptions, resources: Resources
) -> list[Plan]:
    budgets = [sized(budget, target) for budget in budgets]
    return plans_for(planner_for(target, budgets, options, running, resources), budgets, target, running, resources)


def open_target(
    model: Model, options: PlanOptions, resources: Resources | None = None, converted_path: Path | None = None
) -> Target:
    """A family that we lack is converted to `converted_path` first, if the target needs its standard spelling."""
    kind = target_for(Path(), options.target) if options.target else usual_target(model)
    asked = options.for_target(kind.name)
    if kind.standard_spelling and lacks_family(model):
        converter = find_converter(model, options.converter)
        if not (resources and converted_path):
            raise InputError("the plan would need the converter's file; convert first, and give that as the model")
        kept = resources.section("Converting", {"the converter": str(converter)}, as_asked=False)
        model = converted(model, converter, converted_path, kept)
    elif options.converter:
        note("the converter is not needed for this model and target")
    target = kind(model, model.source, asked)
    return target.carrying() if isinstance(target, TreeTarget) and options.carry != "off" else target


def planner_for(
    target: Target,
    budgets: Sequence[Budget],
    options: PlanOptions,
    running: RunOptions,
    resources: Resources,
    outputs: Sequence[Path] = (),
    calibrating: Footprint | None = None,
) -> FlatPlanner | RollPlanner:
    def foresee(largest: Callable[[bool], Footprint], later: int) -> None:
        footprint = largest(bool(calibrating or options.stats))
        later += (len(budgets) - 1) * later // _RUNG_SHARE
        if workers := resources.cluster:
            workers.require(Footprint(footprint.bytes + _LATER_STAGES_BYTES, footprint.what))
        footprint = Footprint(0) if workers else footprint
        if calibrating:  # What torch has taken, it keeps.
            footprint, later = parallel.largest([footprint, calibrating]), later + TORCH_BYTES
        resources.memory.require(footprint, later + _LATER_STAGES_BYTES)
        if outputs:
            sizes = [about_least_bytes(target.model, budget) for budget in budgets]
            check_space(outputs[0], sum(sizes), [*outputs[1:], *map(partial_of, outputs[1:])])

    kind: Kind = "samples" if calibrating or options.stats else "rounding"
    sampled = sum(sampled_weights(math.prod(one.shape)) for one in target.model.tensors.values() if one.shape[1:])
    backend = backend_to_measure(running, {} if target.holds_trees else {kind: SAMPLE_FORMATS * sampled})
    if isinstance(target, TreeTarget):
        return RollPlanner(target, options, backend, resources, foresee)
    assert isinstance(target, FlatTarget)
    return FlatPlanner(target, options, backend.losses, resources, foresee)


def about_least_bytes(model: Model, budget: Budget) -> int:
    """Before anything is read. The largest tensor is left out, as it may be a tied copy."""
    tensors = sorted((one for one in model.tensors.values() if one.numeric), key=lambda one: one.bytes)[:-1]
    weights = sum(math.prod(one.shape) for one in tensors)
    wanted = int(format_bits(budget.type) * weights / 8) if budget.type else budget.limit(weights)
    return min(max(wanted or 0, 0), sum(one.bytes for one in tensors))


def settings_of(budgets: Sequence[Budget], options: PlanOptions) -> dict[str, str]:
    """The settings that decide what is measured."""
    flags = {
        f"--{name.replace('_', '-')}": str(value)
        for name, value in vars(options).items()
        if value not in (None, (), []) and name not in ("metadata", "split_size")
    }
    return flags | {"the budget": " ".join(map(str, budgets))}
