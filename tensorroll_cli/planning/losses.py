"""Puts every tensor's measured errors on one scale, so that the solver can trade them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from .. import journal
from ..errors import some
from ..formats import F32, FORMATS, Format
from ..jobs import Jobs
from ..observer import warn
from ..targets.model import Role, Slot
from .guides import GuideRef, Guides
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
    return measure_slot(slot, formats, guides.prepare(ref, slot.shape), measure) if formats else Measurement({})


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
    lossy = [list(offered - {F32, FORMATS[slot.source.dtype]}) for slot, offered in zip(slots, formats, strict=True)]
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
