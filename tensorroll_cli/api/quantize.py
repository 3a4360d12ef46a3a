"""All the stages in a row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..backends import settled, weighs_work
from ..calibration import require_extra
from ..execution.options import RunOptions, working
from ..execution.record import Record, failure_path
from ..planning.request import Budget, PlanOptions, output_paths
from ..runtime.errors import InputError, TensorRollError
from ..runtime.files import file_named, scratch_of
from ..runtime.observer import note
from ..runtime.shelf import Shelf
from ..targets import target_for
from .budgets import plans_for, sized
from .calibrate import Texts, calibration_of, text_paths
from .inputs import AnyModel, files_of, open_model
from .plan import about_least_bytes, open_target, planner_for, settings_of
from .run import claimed, run_plan


def quantize(
    model: AnyModel,
    output: str | Path,
    budgets: Budget | Sequence[Budget],
    options: PlanOptions | None = None,
    running: RunOptions | None = None,
    *,
    calibrated: bool = False,
    text: Texts = None,
    tokens: int | None = None,
) -> list[Record]:
    """All four stages, for each budget; `{budget}` in the output's name stands for it.

    With `calibrated` or `text` files, `calibrate` runs first, on about `tokens`. Its statistics are not kept.
    """
    budgets = [budgets] if isinstance(budgets, Budget) else budgets
    outputs, options = output_paths(output, budgets), options or PlanOptions()
    if target_for(outputs[0], options.target).suffix:
        file_named(output)
    return quantize_to(model, outputs, budgets, options, running or RunOptions(), calibrated, text, tokens)


def quantize_to(
    model: AnyModel,
    outputs: Sequence[Path],
    budgets: Sequence[Budget],
    options: PlanOptions,
    running: RunOptions,
    calibrated: bool,
    text: Texts,
    tokens: int | None,
    kept_stats: Path | None = None,
) -> list[Record]:
    """`kept_stats` is a lasting place for the statistics. If they are there, they are not measured again."""
    kind = target_for(outputs[0], options.target)
    options = replace(options, target=kind.name)
    if calibrated or text:
        if options.stats or options.imatrix:
            raise InputError(
                "--calibrate and --text measure afresh; leave them out, or leave out --stats and --imatrix"
            )
        require_extra()
    elif tokens is not None:
        raise InputError("--tokens is the amount of calibration; add --calibrate or --text, or leave it out")
    model = open_model(model, revision=options.revision, lora=options.lora)
    for path in outputs:
        claimed(path, [*model.checkpoint.files(), *options.guide_files.paths, *text_paths(text)], kind)

    @contextmanager
    def recording_failure() -> Iterator[None]:
        try:
            yield
        except TensorRollError as error:
            for path in () if isinstance(error, InputError) else outputs:
                asked = running.backend, running.settings
                backend = "auto" if weighs_work(*asked) else settled(*asked)
                with suppress(OSError):
                    Record.unplanned(kind.name, model.source, backend, str(error)).write(failure_path(path))
            raise

    asked = settings_of(budgets, options) | (
        {"--text": str(text), "--tokens": str(tokens)} if calibrated or text else {}
    )
    with working(running, files_of(model, *options.guide_files.paths), outputs, asked) as each:
        first, scratch = each[0], scratch_of(outputs[0])
        with recording_failure():
            target = open_target(model, options, first, scratch / "converted.gguf")
            budgets = [sized(budget, target) for budget in budgets]
            if calibrated or text or options.stats:
                # Each factor serves the measuring and every output. The outputs have the first claim on the disk.
                shelf = Shelf(scratch.absolute(), 2 * sum(about_least_bytes(model, budget) for budget in budgets))
                first, *_ = each = [replace(own, shelf=shelf) for own in each]
                scratch.mkdir(exist_ok=True)
            if calibrated or text:
                stats = kept_stats or scratch / "model.stats"
                if not (kept_stats and kept_stats.exists()):
                    calibration = calibration_of(model, text, tokens, running, first)
                    planner_for(target, budgets, options, running, first, outputs, calibration.footprint).check(budgets)
                    calibration.write(stats)
                options = replace(options, stats=stats)
            planner = planner_for(target, budgets, options, running, first, outputs)
            plans = plans_for(planner, budgets, target, running, first)
        records = [run_plan(plans.pop(0), target, path, running, own) for path, own in zip(outputs, each, strict=True)]
    if not options.guide_files.paths and (model.is_language_model or model.converted) and any(map(_is_lossy, records)):
        how = "`calibrate` on the checkpoint, and --stats," if model.converted is not None else "--calibrate"
        note(f"{how} would add error feedback and a measured mix, which often halve the loss at the same size")
    return records


def _is_lossy(record: Record) -> bool:
    """At 8 bits and more, too little is lost for calibration to be worth its time."""
    return any(share.bytes < share.weights for share in record.formats.values())
