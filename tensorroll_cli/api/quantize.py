"""All the stages in a row."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends import settled, weighs_work
from ..calibration import require_extra
from ..calibration.text_files import text_files
from ..execution.options import RunOptions, working
from ..execution.output import Output
from ..execution.record import Record, failure_path, record_path
from ..models import Model
from ..planning.budget import Budget, output_paths
from ..planning.request import PlanOptions
from ..runtime.errors import InputError, TensorRollError
from ..runtime.files import file_named, partial_of, scratch_of, stamp
from ..runtime.jobs import Resources
from ..runtime.needs import Needs
from ..runtime.observer import note
from ..statistics import Statistics
from ..statistics.factor_cache import FactorCache
from ..statistics.references import StatisticsFiles
from ..targets import target_for
from .calibrate import CalibrationOptions, Texts, calibration_of, text_paths
from .converting import conversion_section, converted, converted_bytes
from .inputs import AnyModel, files_of, open_model
from .planning import Planning, converter_for, target_kind
from .run import run_plan

if TYPE_CHECKING:
    from ..calibration.calibrate import Calibration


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
    paths, options, running = output_paths(output, budgets), options or PlanOptions(), running or RunOptions()
    kind = target_for(paths[0], options.target)
    if kind.suffix:
        file_named(output)
    options = replace(options, target=kind.name)
    calibrating = calibration_asked(options, calibrated, text, tokens)
    model = open_model(model, revision=options.revision, lora=options.lora)
    outputs = claimed_outputs(paths, model, options, calibrating, running.force)
    resources = running.resources()
    with _recording_failure(paths, model, options, running):
        job = Quantization(model, budgets, options, running, resources, calibrating)
    with job:
        records = job.write(outputs)
    if not (calibrating or options.statistics_files.paths):
        _suggest_calibration(model, records)
    return records


def calibration_asked(
    options: PlanOptions, calibrated: bool, text: Texts, tokens: int | None
) -> CalibrationOptions | None:
    if not (calibrated or text):
        if tokens is not None:
            raise InputError("--tokens is the amount of calibration; add --calibrate or --text, or leave it out")
        return None
    if options.stats or options.imatrix:
        raise InputError("--calibrate and --text measure afresh; leave them out, or leave out --stats and --imatrix")
    require_extra()
    return CalibrationOptions(text_paths(text), tokens)


def claimed_outputs(
    paths: Sequence[Path], model: Model, options: PlanOptions, calibrating: CalibrationOptions | None, force: bool
) -> list[Output]:
    texts = text_files(calibrating.texts) if calibrating else []
    inputs = [*model.checkpoint.files(), *options.statistics_files.paths, *texts]
    outputs = [Output(path, target_kind(model, options), inputs, force) for path in paths]
    for output in outputs if options.split_size else ():
        output.check_split()
    return outputs


class Quantization(ExitStack):
    """From a model to an artifact for each budget. It reads no weight until `write` has checked what it needs."""

    def __init__(
        self,
        model: Model,
        budgets: Sequence[Budget],
        options: PlanOptions,
        running: RunOptions,
        resources: Resources,
        calibrating: CalibrationOptions | None,
    ) -> None:
        super().__init__()
        self._model, self._budgets, self._options = model, budgets, options
        self._running, self._resources, self._calibrating = running, resources, calibrating
        self._converter = converter_for(model, options)
        # What the converter writes is the planner's model, so that one has to wait.
        self._planning = None if self._converter else self._planning_for(model)
        self._calibration: Calibration | None = None
        if calibrating:
            self._calibration = calibration_of(model, calibrating, running, resources)

    def _planning_for(self, model: Model) -> Planning:
        calibrating = self._calibrating is not None
        planning = Planning(model, self._budgets, self._options, self._running, self._resources, calibrating)
        return self.enter_context(planning)

    def needs(self, has_statistics: bool) -> Needs:
        """`has_statistics` says that an earlier run has calibrated."""
        needs = Needs(files=converted_bytes(self._model) if self._converter else 0)
        if self._calibration and not has_statistics:
            needs = needs.then(self._calibration.needs)
        if self._planning:
            needs = needs.then(self._planning.needs).then(Needs(files=self._planning.output_bytes))
        return needs

    def write(self, outputs: Sequence[Output], kept_statistics: Path | None = None) -> list[Record]:
        """`kept_statistics` is a lasting place for them. If they are there, they are not measured again."""
        paths, options = [output.path for output in outputs], self._options
        asked = options.deciding_flags(self._budgets) | (self._calibrating.flags if self._calibrating else {})
        inputs, scratch = files_of(self._model, *options.statistics_files.paths), scratch_of(paths[0])
        measured_path = kept_statistics or scratch / "model.stats"
        has_statistics = bool(kept_statistics and kept_statistics.exists())
        begun = [*map(partial_of, [*paths[1:], measured_path]), scratch]
        recording_failure = _recording_failure(paths, self._model, options, self._running)
        with working(self._running, inputs, paths, asked, self._resources) as each, recording_failure:
            first = each[0]
            self.needs(has_statistics).check(first, begun)
            calibration = None if has_statistics else self._calibration
            if calibration:
                calibration.check_texts()
            if not self._planning:
                self._planning = self._planning_for(self._converted(scratch / "converted.gguf", first))
                self.needs(has_statistics).check(first, begun)
            planning = self._planning
            scratch.mkdir(exist_ok=True)
            if calibration:
                planning.check_budgets(first)
                calibration.write(measured_path, first)

            # Each factor serves the measuring and every output. The outputs have the first claim on the disk.
            cache = FactorCache(scratch.absolute(), spare_bytes=2 * planning.output_bytes)
            files = StatisticsFiles.at(measured_path) if self._calibration else options.statistics_files
            statistics = Statistics(planning.target.model, files, cache)
            plans = planning.plans(statistics, first)
            self.close()
            return [
                run_plan(plans.pop(0), planning.target, output, self._running, resources, statistics)
                for output, resources in zip(outputs, each, strict=True)
            ]

    def _converted(self, path: Path, resources: Resources) -> Model:
        assert self._converter
        return converted(self._model, self._converter, path, conversion_section(self._converter, resources))


@contextmanager
def _recording_failure(
    paths: Sequence[Path], model: Model, options: PlanOptions, running: RunOptions
) -> Iterator[None]:
    """For a failure before there were ops. A run writes its own record."""
    records = [*map(record_path, paths), *map(failure_path, paths)]
    earlier = list(map(stamp, records))
    try:
        yield
    except TensorRollError as error:
        recorded = earlier != list(map(stamp, records))
        if not (recorded or isinstance(error, InputError)):
            asked = running.backend, running.settings
            backend = "auto" if weighs_work(*asked) else settled(*asked)
            record = Record.unplanned(str(options.target), model.source, backend, str(error))
            for path in paths:
                with suppress(OSError, TensorRollError):
                    record.write(failure_path(path))
        raise


def _suggest_calibration(model: Model, records: Sequence[Record]) -> None:
    """At 8 bits and more, too little is lost for calibration to be worth its time."""
    lossy = any(share.bytes < share.weights for record in records for share in record.formats.values())
    if lossy and model.is_language_model:
        how = "`calibrate` on the checkpoint, and --stats," if not model.runs_in_transformers else "--calibrate"
        note(f"{how} would add error feedback and a measured mix, which often halve the loss at the same size")
