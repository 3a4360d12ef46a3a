"""Puts every tensor's measured errors on one scale, so that the solver can trade them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import NamedTuple

from ..formats.protocol import RowFormat
from ..models.parameters import HEAD, Parameter
from ..runtime.errors import some
from ..runtime.jobs import Jobs, Resources
from ..runtime.memory import Footprint
from ..runtime.observer import warn
from ..statistics import Statistics
from ..statistics.references import MeasuredRef, StatisticsRef
from .measuring import Measure, Measurement, measure_parameter, measuring_footprint
from .protocol import measuring_section
from .sensitivity import sensitivity


@dataclass(frozen=True)
class Losses:
    """One tensor's loss in each format, and the statistics that it was measured with."""

    by_format: dict[RowFormat, float]
    reference: StatisticsRef | None
    note: str | None


class _Job(NamedTuple):
    parameter: Parameter
    formats: list[RowFormat]
    """Those that lose something."""
    reference: StatisticsRef | None


def _job(parameter: Parameter, formats: set[RowFormat], statistics: Statistics) -> _Job:
    if not parameter.role.matrix:
        return _Job(parameter, [], None)
    lossy = [format for format in formats if format.name not in ("F32", parameter.source.dtype)]
    return _Job(parameter, lossy, statistics.reference_for(parameter))


def _measure(statistics: Statistics, measure: Measure, job: _Job) -> Measurement:
    """Formats that round their columns in one order share a factor."""
    measurement = Measurement({})
    for group in sorted({format.ordered_in for format in job.formats}, key=lambda group: group or 0):
        formats = [format for format in job.formats if format.ordered_in == group]
        importance = statistics.importance(job.reference, job.parameter.shape, group)
        more = measure_parameter(job.parameter, formats, importance, measure)
        measurement = more._replace(relative=measurement.relative | more.relative)
    return measurement


def measure_losses(
    parameters: Sequence[Parameter],
    formats: Sequence[set[RowFormat]],
    statistics: Statistics,
    measure: Measure,
    resources: Resources,
) -> dict[str, Losses]:
    """By source tensor. With Hessians a loss estimates KL divergence; without, it is relative error times a prior."""

    def footprint(job: _Job) -> Footprint:
        has_factor = isinstance(job.reference, MeasuredRef)
        return measuring_footprint(job.parameter, statistics.factor_bytes(job.parameter.shape) if has_factor else 0)

    measuring = Jobs[_Job](
        "Measuring",
        partial(_measure, statistics, measure),
        key=lambda job: job.parameter.source.name,
        size=lambda job: job.parameter.source.bytes,
        footprint=footprint,
        result_bytes=2048,
    )
    jobs = [_job(parameter, offered, statistics) for parameter, offered in zip(parameters, formats, strict=True)]
    results = measuring.run(jobs, measuring_section(statistics, resources), resources)
    measurements = [Measurement(*result) for result in results]

    losses, thin = {}, defaultdict(list)
    for job, offered, measurement, whole in zip(
        jobs, formats, measurements, _whole_losses(parameters, measurements), strict=True
    ):
        name = job.parameter.source.name
        by_format = {format: float(f"{whole * measurement.relative.get(format.name, 0):.5g}") for format in offered}
        losses[name] = Losses(by_format, job.reference, measurement.note)
        if measurement.note:
            thin[measurement.note].append(name)
    for note, names in thin.items():
        warn(f"{some(names)}: {note}")
    return losses


def _whole_losses(parameters: Sequence[Parameter], measurements: Sequence[Measurement]) -> list[float]:
    """The loss of zeroing each tensor. A tensor whose statistics are too thin is taken to be a typical one."""
    layers = max(parameter.layer or 0 for parameter in parameters) + 1
    tied = all(parameter.role != HEAD for parameter in parameters)
    priors = [sensitivity(parameter, layers, tied) for parameter in parameters]
    pairs = list(zip((measurement.whole for measurement in measurements), priors, strict=True))
    typical = median([whole / prior for whole, prior in pairs if whole] or [1])
    return [typical * prior if whole is None else whole for whole, prior in pairs]
