"""Scan, measure, solve: from a checkpoint and budgets to a plan for each."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint import Checkpoint
from ..checkpoint.scan import CHUNK_WEIGHTS, Scan, refuse_non_finite, scan
from ..errors import InputError, some
from ..formats import F32, Format
from ..observer import warn
from ..parallel import largest
from ..sizes import show_size
from ..targets import open_model
from ..targets.model import Model, Role, Slot, Stored, TargetOptions
from .document import Candidate, Plan, TensorPlan
from .guides import Guides
from .losses import Losses, weigh
from .measuring import Measure, measuring_need
from .menus import Menu, Rules
from .needs import Foresee, bookkeeping_bytes
from .request import Budget, PlanOptions
from .solver import Option, marginal_value, solve


@dataclass(frozen=True)
class _Survey:
    """What is known before anything is measured."""

    model: Model
    scans: dict[str, Scan]
    kept: list[Slot]
    merged: list[Slot]
    fixed_bytes: int
    """The header and the constants."""

    @property
    def weights(self) -> int:
        return sum(math.prod(slot.shape) for slot in self.kept)

    def bytes_of(self, slot: Slot, format: Format) -> int:
        return self.model.padded(format.bytes_of(slot.shape))


def is_copy_of_twin(slot: Slot, scans: dict[str, Scan]) -> bool:
    return slot.twin in scans and scans[slot.twin].chunks == scans[slot.source.name].chunks


def make_plans(
    checkpoint: Checkpoint,
    budgets: Sequence[Budget],
    options: PlanOptions,
    measure: Measure,
    threads: int | None,
    foresee: Foresee,
) -> list[Plan]:
    """All budgets share one scan and one measurement."""
    options.check_for_gguf()
    blank = Plan(
        target="gguf",
        source=checkpoint.source,
        target_options=TargetOptions(pre_tokenizer=options.pre_tokenizer),
        tensors={},
    )
    model = open_model("gguf", checkpoint, checkpoint.source, blank.target_options)
    rules = Rules(options, model.slots)
    guides = Guides(checkpoint, options.guide_files)
    _fixed_bytes(model, model.slots)  # A tokenizer that cannot be written is refused before the weights are read.
    chunks = sum(math.prod(slot.shape) // CHUNK_WEIGHTS + 1 for slot in model.slots)
    foresee(
        lambda hessians: largest([measuring_need(slot, hessians and slot.role != Role.EXACT) for slot in model.slots]),
        bookkeeping_bytes(4 * len(model.slots), 2 * chunks),
    )
    survey = _survey(model, threads)
    _check_guides(survey, guides)
    blank = blank.model_copy(update={"guide_files": guides.files})

    def menu(slot: Slot, budget: Budget) -> Menu:
        aliases = [other.source.name for other in survey.merged if other.twin == slot.source.name]
        return rules.menu(slot, aliases, survey.scans[slot.source.name], budget.format)

    ladder = [[menu(slot, budget) for slot in survey.kept] for budget in budgets]
    for budget, menus in zip(budgets, ladder, strict=True):
        _check_room(survey, budget, menus)
    formats = [{format for menu in menus for format in menu.formats} for menus in zip(*ladder, strict=True)]
    losses = weigh(survey.kept, formats, model.layers, guides, measure, threads)
    return [_decide(blank, survey, budget, menus, losses) for budget, menus in zip(budgets, ladder, strict=True)]


def _fixed_bytes(model: Model, slots: Sequence[Slot]) -> int:
    constants = [Stored(name, F32, (len(values),)) for name, values in model.constants.items()]
    tensors = [Stored(slot.name, F32, slot.shape) for slot in slots]
    return model.layout([*tensors, *constants]).bytes - sum(model.padded(F32.bytes_of(t.shape)) for t in tensors)


def _survey(model: Model, threads: int | None) -> _Survey:
    scans = scan([slot.source for slot in model.slots], threads)
    for name, found in scans.items():
        refuse_non_finite(name, found.non_finite)
    merged = [slot for slot in model.slots if is_copy_of_twin(slot, scans)]
    kept = [slot for slot in model.slots if slot not in merged]
    return _Survey(model, scans, kept, merged, _fixed_bytes(model, kept))


def _check_room(survey: _Survey, budget: Budget, menus: list[Menu]) -> None:
    smallest = (survey.bytes_of(slot, menu.formats[0]) for slot, menu in zip(survey.kept, menus, strict=True))
    budget.check_room(survey.fixed_bytes + sum(smallest), survey.weights)


def _check_guides(survey: _Survey, guides: Guides) -> None:
    matrices = [slot for slot in survey.kept if slot.role != Role.EXACT]
    if guides.statistics:
        guides.statistics.check(survey.model, survey.scans, matrices)
    if guides.imatrix:
        inner = [slot.name for slot in matrices if slot.layer is not None]
        lacking = [name for name in inner if name not in guides.imatrix]
        if lacking == inner:
            raise InputError(f"{guides.imatrix.path}: it has none of this model's tensors; is it another model's?")
        if lacking:
            warn(f"{guides.imatrix.path} has nothing for {some(lacking)}, so they go by their weights alone")


def _decide(blank: Plan, survey: _Survey, budget: Budget, menus: list[Menu], losses: list[Losses]) -> Plan:
    candidates = [
        [Candidate(format=f.name, bytes=survey.bytes_of(slot, f), loss=loss.by_format[f]) for f in menu.formats]
        for slot, menu, loss in zip(survey.kept, menus, losses, strict=True)
    ]
    options = [[Option(one.bytes, one.loss) for one in offered] for offered in candidates]
    limit = budget.limit(survey.weights)
    room = sum(max(menu).bytes for menu in options) if limit is None else limit - survey.fixed_bytes
    chosen = solve(options, room, slack=limit and limit // 100)
    price = marginal_value(options, chosen)

    tensors = {
        slot.source.name: _entry(slot, survey.scans[slot.source.name], menu, loss, offered, offered[index], price)
        for slot, menu, loss, offered, index in zip(survey.kept, menus, losses, candidates, chosen, strict=True)
    }
    for slot in survey.merged:
        found = survey.scans[slot.source.name]
        why = f"identical to {slot.twin}, and stored once"
        tensors[slot.source.name] = TensorPlan(
            decision="MERGED", why=why, twin=slot.twin, shape=slot.source.shape, bytes=0, scan=found
        )

    total = survey.fixed_bytes + sum(menu[index].bytes for menu, index in zip(options, chosen, strict=True))
    replaced = Counter(
        (offered[index].format, menu.instead_of, menu.why)
        for menu, offered, index in zip(menus, candidates, chosen, strict=True)
        if menu.instead_of
    )
    for (format, wanted, refusal), count in replaced.items():
        warn(f"{format} instead of {wanted} in {count} of the tensors: {refusal}")
    if limit is not None and total < 0.99 * limit:
        cause = "no larger format fits in the rest" if price else "no format on offer would lose less"
        warn(f"{budget} allows {show_size(limit)}, but the file takes only {show_size(total)}: {cause}")
    sizes = {"budget": str(budget), "budget_bytes": limit, "bytes": total, "weights": survey.weights}
    estimate = (
        float(f"{sum(entry.loss or 0 for entry in tensors.values()):.3g}") if blank.guide_files.statistics else None
    )
    return blank.model_copy(
        update={**sizes, "estimated_kl": estimate, "tensors": tensors, "dropped": survey.model.dropped}
    )


def _entry(
    slot: Slot, found: Scan, menu: Menu, losses: Losses, offered: list[Candidate], best: Candidate, price: float
) -> TensorPlan:
    others = [one for one in offered if one is not best]
    second = min(others, key=lambda one: one.loss + price * one.bytes, default=None)
    copied = best.format == slot.source.dtype
    return TensorPlan(
        decision="PRESERVE" if copied else "QUANTIZE",
        format=None if copied else best.format,
        guide=losses.guide,
        note=losses.note,
        why=menu.why or (_comparison(best, second) if second else "the only format that its rows and values allow"),
        runner_up=second.format if second else None,
        shape=slot.source.shape,
        dtype=slot.source.dtype,
        bytes=best.bytes,
        loss=best.loss,
        candidates=tuple(offered),
        scan=found,
    )


def _comparison(best: Candidate, second: Candidate) -> str:
    loss = f"{second.loss / best.loss:.3g}x the loss" if best.loss else "some loss" if second.loss else "no loss either"
    if second.bytes > best.bytes:
        return f"{second.format} has {loss} for {show_size(second.bytes - best.bytes)} more, better spent elsewhere"
    if second.bytes < best.bytes:
        return f"{second.format} has {loss} and saves only {show_size(best.bytes - second.bytes)}"
    return f"{second.format} has {loss} at the same size"
