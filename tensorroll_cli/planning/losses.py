"""Puts every tensor's measured errors on one scale, so that the solver can trade them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..formats.protocol import RowFormat
from ..models.parameters import HEAD, Parameter
from ..runtime.errors import some
from ..runtime.jobs import Jobs, Resources
from ..runtime.observer import warn
from .importance import GuideRef, Importances
from .measuring import Measure, Measurement, measure_parameter, measuring_footprint
from .sensitivity import sensitivity

_Job = tuple[Parameter, list[RowFormat], GuideRef | None]


@dataclass(frozen=True)
class Losses:
    by_format: dict[RowFormat, float]
    guide: GuideRef | None
    note: str | None


def _measure(importances: Importances, measure: Measure, job: _Job) -> Measurement:
    parameter, formats, ref = job
    found = Measurement({})
    for group in sorted({format.ordered_in for format in formats}, key=lambda group: group or 0):
        alike = [format for format in formats if format.ordered_in == group]
        more = measure_parameter(parameter, alike, importances.prepare(ref, parameter.shape, group), measure)
        found = more._replace(relative=found.relative | more.relative)
    return found


def weigh(
    parameters: Sequence[Parameter],
    formats: Sequence[set[RowFormat]],
    layers: int,
    importances: Importances,
    measure: Measure,
    resources: Resources,
) -> list[Losses]:
    """With statistics a loss estimates KL divergence; without, it is relative error times a prior."""
    tied = all(one.role != HEAD for one in parameters)
    refs = [importances.best_for(one) if one.role.matrix else None for one in parameters]

    measuring = Jobs[_Job](
        "Measuring",
        partial(_measure, importances, measure),
        key=lambda job: job[0].source.name,
        size=lambda job: job[0].source.bytes,
        footprint=lambda job: measuring_footprint(
            job[0], importances.factor_bytes(job[0].shape) if job[2] and job[2].statistics else 0
        ),
        result_bytes=2048,
    )
    lossy = [
        [format for format in own if format.name not in ("F32", one.source.dtype) and one.role.matrix]
        for one, own in zip(parameters, formats, strict=True)
    ]
    jobs, kept = list(zip(parameters, lossy, refs, strict=True)), importances.measuring_section(resources)
    found = [Measurement(*one) for one in measuring.run(jobs, kept, resources)]
    priors = [sensitivity(one, layers, tied) for one in parameters]
    # A tensor whose statistics are too thin is taken to be like the typical one.
    typical = statistics.median(
        [one.whole / prior for one, prior in zip(found, priors, strict=True) if one.whole] or [1]
    )

    losses, thin = [], defaultdict(list)
    for parameter, own, ref, one, prior in zip(parameters, formats, refs, found, priors, strict=True):
        weight = typical * prior if one.whole is None else one.whole
        losses.append(Losses({f: float(f"{weight * one.relative.get(f.name, 0):.5g}") for f in own}, ref, one.note))
        if one.note:
            thin[one.note].append(parameter.source.name)
    for note, names in thin.items():
        warn(f"{some(names)}: {note}")
    return losses
