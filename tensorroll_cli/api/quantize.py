"""All the stages in a row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ..backends import settled
from ..calibration import require_extra
from ..execution.options import RunOptions, working
from ..execution.record import Record, failure_path
from ..planning.request import Budget, PlanOptions, output_paths
from ..runtime.errors import InputError, TensorRollError
from ..runtime.files import file_named, scratch_of
from ..targets import target_for
from .calibrate import calibration_of
from .inputs import AnyModel, files_of, open_model
from .plan import open_target, plans_for, settings_of
from .run import claimed, run_plan


def quantize(
    model: AnyModel,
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
    kind = target_for(outputs[0], options.target)
    options = replace(options, target=kind.name)
    if kind.suffix:
        file_named(output)
    if calibrated or text:
        if options.stats or options.imatrix:
            raise InputError(
                "--calibrate and --text measure afresh; leave them out, or leave out --stats and --imatrix"
            )
        require_extra()
    model = open_model(model, revision=options.revision)
    for path in outputs:
        claimed(path, [*model.checkpoint.files(), *options.guide_files.paths, *([Path(text)] if text else [])], kind)

    @contextmanager
    def recording_failure() -> Iterator[None]:
        try:
            yield
        except TensorRollError as error:
            for path in () if isinstance(error, InputError) else outputs:
                backend = settled(running.backend, running.settings)
                with suppress(OSError):
                    Record.unplanned(kind.name, model.source, backend, str(error)).write(failure_path(path))
            raise

    asked = settings_of(budgets, options) | ({"--text": str(text)} if calibrated or text else {})
    with working(running, files_of(model, *options.guide_files.paths), outputs, asked) as each:
        first, stats = each[0], scratch_of(outputs[0]) / "model.stats"
        with recording_failure():
            target = open_target(model, options, first, stats.with_name("converted.gguf"))
            if calibrated or text:
                calibration = calibration_of(model, text, first)
                # A plan without statistics finds any fault in the options, before the long wait.
                plans_for(target, budgets, options, running, first, outputs, calibration.footprint)
                options = replace(options, stats=stats)
                calibration.write(stats)
            plans = plans_for(target, budgets, options, running, first, outputs)
        return [run_plan(plans.pop(0), target, path, running, own) for path, own in zip(outputs, each, strict=True)]
