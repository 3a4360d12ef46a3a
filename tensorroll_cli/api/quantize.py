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
from ..runtime.journal import Facts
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
    options, running = options or PlanOptions(), running or RunOptions()
    paths = output_paths(output, budgets)
    kind = target_for(paths[0], options.target)
    if kind.suffix:
        file_named(output)  # Refuses a name that can only be a folder's.
    options = replace(options, target=kind.name)
    calibration_options = calibration_asked(options, calibrated, text, tokens)
    model = open_model(model, revision=options.revision, lora=options.lora)
    outputs = claimed_outputs(paths, model, options, calibration_options, running.force)
    resources = running.resources()
    with _recording_failure(paths, model, options, running):
        job = Quantization(model, budgets, options, running, resources, calibration_options)
    with job:
        records = job.write(outputs)
    if not (calibration_options or options.statistics_files.paths):
        _suggest_calibration(model, records)
    return records


def calibration_asked(
    options: PlanOptions, calibrated: bool, text: Texts, tokens: int | None
) -> CalibrationOptions | None:
    """None if no calibration is asked for. Refuses flags that contradict one another."""
    if not (calibrated or text):
        if tokens is not None:
            raise InputError("--tokens is the amount of calibration; add --calibrate or --text, or leave it out")
        return None
    if options.stats or options.imatrix:
        raise InputError("--calibrate and --text measure afresh; leave them out, or leave out --stats and --imatrix")
    require_extra()
    return CalibrationOptions(text_paths(text), tokens)


def claimed_outputs(
    paths: Sequence[Path],
    model: Model,
    options: PlanOptions,
    calibration_options: CalibrationOptions | None,
    force: bool,
) -> list[Output]:
    """Refuses a path that is an input or, without `force`, that holds something that we did not write."""
    texts = text_files(calibration_options.texts) if calibration_options else []
    inputs = [*model.checkpoint.files(), *options.statistics_files.paths, *texts]
    outputs = [Output(path, target_kind(model, options), inputs, force) for path in paths]
    if options.split_size:
        for output in outputs:
            output.check_split()
    return outputs


class Quantization(ExitStack):
    """From a model to an artifact for each budget. It reads no weight until `write` has checked what it needs.

    Closing it frees the model that --max-kl scores its trials against.
    """

    def __init__(
        self,
        model: Model,
        budgets: Sequence[Budget],
        options: PlanOptions,
        running: RunOptions,
        resources: Resources,
        calibration_options: CalibrationOptions | None,
    ) -> None:
        super().__init__()
        self._model, self._budgets, self._options = model, budgets, options
        self._running, self._resources = running, resources
        self._calibration_options = calibration_options
        self._converter = converter_for(model, options)
        # With a converter, it is the converter's file that is planned, and that is not written yet.
        self._planning = None if self._converter else self._planning_for(model)
        self._calibration: Calibration | None = None
        if calibration_options:
            self._calibration = calibration_of(model, calibration_options, running, resources)

    def needs(self, already_calibrated: bool) -> Needs:
        """The memory and the disk for all its steps. Those of planning are left out until the model is converted."""
        needs = Needs(files=converted_bytes(self._model) if self._converter else 0)
        if self._calibration and not already_calibrated:
            needs = needs.then(self._calibration.needs)
        if self._planning:
            needs = needs.then(self._planning.needs).then(Needs(files=self._planning.output_bytes))
        return needs

    def write(self, outputs: Sequence[Output], lasting_statistics: Path | None = None) -> list[Record]:
        """Checks, converts, calibrates, plans, and then runs a plan for each output.

        With `lasting_statistics`, calibration writes to that file instead of a scratch one, or is skipped if it exists.
        """
        paths = [output.path for output in outputs]
        scratch = scratch_of(paths[0])
        statistics_path = lasting_statistics or scratch / "model.stats"
        already_calibrated = bool(lasting_statistics and lasting_statistics.exists())
        calibration = None if already_calibrated else self._calibration
        leftovers = [*map(partial_of, [*paths[1:], statistics_path]), scratch]
        inputs = files_of(self._model, *self._options.statistics_files.paths)

        with (
            working(self._running, inputs, paths, self._deciding_flags, self._resources) as resources_by_output,
            _recording_failure(paths, self._model, self._options, self._running),
        ):
            resources = resources_by_output[0]  # The first output's journal keeps the work that all of them share.
            self.needs(already_calibrated).check(resources, leftovers)
            if calibration:
                calibration.check_texts()

            if not self._planning:
                self._planning = self._planning_for(self._convert(scratch / "converted.gguf", resources))
                self.needs(already_calibrated).check(resources, leftovers)
            planning = self._planning

            if planning.has_hessians:
                scratch.mkdir(exist_ok=True)
            if calibration:
                planning.check_budgets(resources)
                calibration.write(statistics_path, resources)

            # Each factor serves the measuring and every output. The outputs have the first claim on the disk.
            cache = FactorCache(scratch.absolute(), spare_bytes=2 * planning.output_bytes)
            files = StatisticsFiles.at(statistics_path) if self._calibration else self._options.statistics_files
            statistics = Statistics(planning.target.model, files, cache)
            plans = planning.plans(statistics, resources)
            self.close()

            # A plan is large, so each is let go once it has run.
            return [
                run_plan(plans.pop(0), planning.target, output, self._running, output_resources, statistics)
                for output, output_resources in zip(outputs, resources_by_output, strict=True)
            ]

    @property
    def _deciding_flags(self) -> Facts:
        """An earlier run's work is resumed only if these were the same."""
        calibration_flags = self._calibration_options.flags if self._calibration_options else {}
        return self._options.deciding_flags(self._budgets) | calibration_flags

    def _planning_for(self, model: Model) -> Planning:
        will_calibrate = self._calibration_options is not None
        planning = Planning(model, self._budgets, self._options, self._running, self._resources, will_calibrate)
        return self.enter_context(planning)

    def _convert(self, path: Path, resources: Resources) -> Model:
        assert self._converter
        return converted(self._model, self._converter, path, conversion_section(self._converter, resources))


@contextmanager
def _recording_failure(
    paths: Sequence[Path], model: Model, options: PlanOptions, running: RunOptions
) -> Iterator[None]:
    """Writes OUT.failed.json for a failure before there were ops. A run writes its own, and bad input gets none."""
    record_paths = [*map(record_path, paths), *map(failure_path, paths)]
    stamps_before = list(map(stamp, record_paths))
    try:
        yield
    except TensorRollError as error:
        already_recorded = stamps_before != list(map(stamp, record_paths))
        if not (already_recorded or isinstance(error, InputError)):
            depends_on_work = weighs_work(running.backend, running.settings)
            backend = "auto" if depends_on_work else settled(running.backend, running.settings)
            record = Record.unplanned(str(options.target), model.source, backend, str(error))
            for path in paths:
                with suppress(OSError, TensorRollError):
                    record.write(failure_path(path))
        raise


def _suggest_calibration(model: Model, records: Sequence[Record]) -> None:
    """At 8 bits and more, too little is lost for calibration to be worth its time."""
    lossy = any(share.bytes < share.weights for record in records for share in record.formats.values())
    if lossy and model.is_language_model:
        how = "--calibrate" if model.runs_in_transformers else "`calibrate` on the checkpoint, and --stats,"
        note(f"{how} would add error feedback and a measured mix, which often halve the loss at the same size")
