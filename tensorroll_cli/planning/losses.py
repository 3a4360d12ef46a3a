"""Puts every tensor's measured errors on one scale, so that the solver can trade them."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import some
from ..formats import F32, FORMATS, Format
from ..observer import warn
from ..parallel import run_jobs
from ..targets.model import Role, Slot
from .guides import GuideRef, Guides
from .measuring import Measure, Measurement, measure_slot
from .sensitivity import sensitivity


@dataclass(frozen=True)
class Losses:
    by_format: dict[Format, float]
    guide: GuideRef | None
    note: str | None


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

    def measure_one(index: int) -> Measurement:
        slot = slots[index]
        lossy = list(formats[index] - {F32, FORMATS[slot.source.dtype]})
        return measure_slot(slot, lossy, guides.prepare(refs[index], slot.shape), measure) if lossy else Measurement({})

    found = run_jobs("Measuring", measure_one, range(len(slots)), lambda index: slots[index].source.bytes, threads)
    priors = [sensitivity(slot, layers, tied) for slot in slots]
    # A tensor whose statistics are too thin is taken to be like the typical one.
    typical = statistics.median(
        [one.whole / prior for one, prior in zip(found, priors, strict=True) if one.whole] or [1]
    )

    losses, thin = [], defaultdict(list)
    for slot, offered, ref, one, prior in zip(slots, formats, refs, found, priors, strict=True):
        weight = typical * prior if one.whole is None else one.whole
        losses.append(Losses({f: float(f"{weight * one.relative.get(f, 0):.5g}") for f in offered}, ref, one.note))
        if one.note:
            thin[one.note].append(slot.source.name)
    for note, names in thin.items():
        warn(f"{some(names)}: {note}")
    return losses
