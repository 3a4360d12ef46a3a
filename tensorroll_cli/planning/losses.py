"""Puts every tensor's measured errors on one scale, so that the solver can trade them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..formats import Format
from ..runtime import journal
from ..runtime.errors import some
from ..runtime.jobs import Jobs
from ..runtime.observer import warn
from ..targets.model import Role, Slot
from .importance import GuideRef, Guides
from .measuring import Measure, Measurement, measure_slot, measuring_need
from .sensitivity import sensitivity

_Job = tuple[Slot, list[Format], GuideRef | None]


@dataclass(frozen=True)
class Losses:
    by_format: dict[Format, float]
    guide: GuideRef | None
    note: str | None


def _measure(guides: Guides, measure: Measure, job: _Job) -> Measurement:
    slot, formats, ref = job
    found = Measurement({})
    for group in sorted({format.ordered_in for format in formats}, key=lambda group: group or 0):
        alike = [format for format in formats if format.ordered_in == group]
        more = measure_slot(slot, alike, guides.prepare(ref, slot.shape, group), measure)
        found = more._replace(relative=found.relative | more.relative)
    return found


def weigh(
    slots: Sequence[Slot],
    formats: Sequence[set[Format]],
    layers: int,
    guides: Guides,
    measure: Measure,
    threads: int | None,
) -> list[Losses]:
    """With statistics a loss estimates KL divergence; without, it is relative error times a prior."""
    tied = all(slot.role != Role.HEAD for slot in slots)
    refs = [None if slot.role == Role.EXACT else guides.best_for(slot) for slot in slots]

    measuring = Jobs[_Job](
        "Measuring",
        partial(_measure, guides, measure),
        key=lambda job: job[0].source.name,
        size=lambda job: job[0].source.bytes,
        need=lambda job: measuring_need(job[0], bool(job[2] and job[2].statistics)),
        result_bytes=2048,
    )
    lossy = [
        [format for format in offered if format.name not in ("F32", slot.source.dtype) and slot.role != Role.EXACT]
        for slot, offered in zip(slots, formats, strict=True)
    ]
    kept = journal.section(f"Measuring{' with statistics' * bool(guides.statistics)}", guides.facts)
    found = [Measurement(*one) for one in measuring.run(list(zip(slots, lossy, refs, strict=True)), kept, threads)]
    priors = [sensitivity(slot, layers, tied) for slot in slots]
    # A tensor whose statistics are too thin is taken to be like the typical one.
    typical = statistics.median(
        [one.whole / prior for one, prior in zip(found, priors, strict=True) if one.whole] or [1]
    )

    losses, thin = [], defaultdict(list)
    for slot, offered, ref, one, prior in zip(slots, formats, refs, found, priors, strict=True):
        weight = typical * prior if one.whole is None else one.whole
        losses.append(Losses({f: float(f"{weight * one.relative.get(f.name, 0):.5g}") for f in offered}, ref, one.note))
        if one.note:
            thin[one.note].append(slot.source.name)
    for note, names in thin.items():
        warn(f"{some(names)}: {note}")
    return losses
