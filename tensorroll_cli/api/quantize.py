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
from ..targets import target_for
from .calibrate import calibration_of
from .inputs import Model, files_of, open_checkpoint
from .plan import plans_for, settings_of
from .run import artifact_named, check_artifact, run_in_journal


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
    artifact_named(output, target)
    if calibrated or text:
        if options.stats or options.imatrix:
            raise InputError(
                "--calibrate and --text measure afresh; leave them out, or leave out --stats and --imatrix"
            )
        require_extra()
    checkpoint = open_checkpoint(model, revision=options.revision)
    for path in outputs:
        check_artifact(path, [*checkpoint.files(), *options.guide_files.paths, *([Path(text)] if text else [])], target)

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

    asked = settings_of(budgets, options) | ({"--text": str(text)} if calibrated or text else {})
    with working(running, files_of(checkpoint, *options.guide_files.paths), outputs, asked) as journals:
        with recording_failure():
            if calibrated or text:
                calibration = calibration_of(checkpoint, text, running)
                plans_for(
                    checkpoint, budgets, options, running, outputs, calibration.footprint
                )  # It finds any fault in them.
                options = replace(options, stats=(stats := journals[0].folder / "model.stats"))
                calibration.write(stats, journals[0])
            plans = plans_for(checkpoint, budgets, options, running, outputs)
        records = []
        for own in journals:
            own.contents = journals[0].contents
            with own.in_use():
                records.append(run_in_journal(plans.pop(0), own.output, checkpoint, running))
        return records
