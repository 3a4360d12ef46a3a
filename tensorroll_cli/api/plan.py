"""From a checkpoint to plans."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..execution.options import RunOptions, working
from ..models import Model
from ..planning.budget import Budget, output_paths
from ..planning.document import Plan
from ..planning.request import PlanOptions
from ..runtime.claims import Claim, check_file_output
from ..runtime.documents import check_document_output
from ..runtime.errors import InputError
from ..runtime.files import file_named, stamp
from ..runtime.jobs import Resources
from .converting import conversion_section, converted
from .inputs import AnyModel, files_of, open_model
from .planning import Planning, converter_for


def plan(
    model: AnyModel, budget: Budget, options: PlanOptions | None = None, running: RunOptions | None = None
) -> Plan:
    """Measures a checkpoint and decides what each tensor becomes. Save the result with `.write(path)`."""
    options, running = options or PlanOptions(), running or RunOptions()
    model = open_model(model, revision=options.revision, lora=options.lora)
    if converter_for(model, options):
        raise InputError("the plan would need the converter's file; convert first, and give that as the model")
    with working(running, files_of(model, *options.statistics_files.paths)) as (resources,):
        return _plans(model, [budget], options, running, resources)[0]


def write_plans(
    model: AnyModel, output: str | Path, budgets: Sequence[Budget], options: PlanOptions, running: RunOptions
) -> list[Plan]:
    """Unlike `plan`, it can be resumed."""
    paths = output_paths(file_named(output), budgets)
    model = open_model(model, revision=options.revision, lora=options.lora)
    inputs = [*model.checkpoint.files(), *options.statistics_files.paths]
    for path in paths:
        check_document_output(path, inputs, running.force)
    asked = options.deciding_flags(budgets)
    with working(running, files_of(model, *options.statistics_files.paths), paths, asked) as (resources, *_):
        if converter := converter_for(model, options):
            model = _converted_beside(paths[0], model, converter, resources, running.force)
        plans = _plans(model, budgets, options, running, resources)
        for path, made in zip(paths, plans, strict=True):
            made.write(path, running.force)
    return plans


def _converted_beside(plan_path: Path, model: Model, converter: Path, resources: Resources, force: bool) -> Model:
    path = plan_path.with_name(f"{plan_path.stem}.converted.gguf")
    kept = conversion_section(converter, resources)

    def is_as_written(file: Path) -> bool:
        """By this command before it was stopped, or for the plan that is there."""
        with suppress(InputError):
            source = Plan.read(plan_path).source
            is_named = source and Path(source.model).resolve() == file.resolve()
            if is_named and file.stat().st_ctime_ns <= plan_path.stat().st_ctime_ns:
                return True
        return kept.done.get("finished") == stamp(file)

    check_file_output(path, model.checkpoint.files())
    Claim(is_as_written, force).check([path])
    return converted(model, converter, path, kept)


def _plans(
    model: Model, budgets: Sequence[Budget], options: PlanOptions, running: RunOptions, resources: Resources
) -> list[Plan]:
    with Planning(model, budgets, options, running, resources) as planning:
        planning.needs.check(resources)
        return planning.plans(planning.given_statistics, resources)
