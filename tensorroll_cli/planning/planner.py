"""Scan, measure, solve: from a checkpoint and budgets to a plan for each."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..formats.group import GroupFormat
from ..formats.protocol import RowFormat
from ..runtime.errors import InputError, some
from ..runtime.observer import warn
from ..runtime.parallel import largest
from ..runtime.sizes import show_size
from ..sources import Checkpoint
from ..sources.scan import CHUNK_WEIGHTS, Scan, refuse_non_finite, scan
from ..targets import open_model
from ..targets.compressed_tensors import CompressedModel
from ..targets.gguf import GgufModel
from ..targets.model import Parameter, Role
from .allowed import Allowed, Rules
from .document import Candidate, Plan, TensorPlan
from .footprints import Foresee, bookkeeping_bytes
from .importance import Importances
from .losses import Losses, weigh
from .measuring import Measure, measuring_footprint
from .module_menus import ModuleRules
from .request import Budget, PlanOptions
from .solver import Cost, curve_of, marginal_value, solve


@dataclass(frozen=True)
class _Survey:
    """What is known before anything is measured."""

    model: GgufModel | CompressedModel
    scans: dict[str, Scan]
    kept: list[Parameter]
    merged: list[Parameter]
    sets: list[list[int]]
    """Of places in `kept`: the slots that must have one format."""

    @property
    def weights(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.kept)

    def bytes_of(self, parameter: Parameter, format: RowFormat) -> int:
        return self.model.padded(
            format.bytes_of(parameter.shape) if parameter.source.numeric else parameter.source.bytes
        )

    def fixed_bytes(self, budget: Budget) -> int:
        """No less than the headers and the constants take."""
        return self.model.fixed_bytes(self.kept, budget.limit(self.weights))

    def menus(self, rules: Rules | ModuleRules, budget: Budget) -> list[Allowed]:
        found: dict[int, Allowed] = {}
        for places in self.sets:
            parameters = [self.kept[place] for place in places]
            names = [parameter.source.name for parameter in parameters]
            largest = max(self.scans[name].largest for name in names)
            names += [other.source.name for other in self.merged if other.twin in names]
            found |= zip(places, rules.menus(parameters, names, largest, budget), strict=True)
        return [found[place] for place in range(len(self.kept))]


def is_copy_of_twin(parameter: Parameter, scans: dict[str, Scan]) -> bool:
    return parameter.twin in scans and scans[parameter.twin].chunks == scans[parameter.source.name].chunks


def make_plans(
    checkpoint: Checkpoint,
    budgets: Sequence[Budget],
    options: PlanOptions,
    target: str,
    measure: Measure,
    threads: int | None,
    foresee: Foresee,
) -> list[Plan]:
    """All budgets share one scan and one measurement."""
    blank = Plan(target=target, source=checkpoint.source, target_options=options.for_target(target), tensors={})
    model = open_model(target, checkpoint, checkpoint.source, blank.target_options)
    assert isinstance(model, GgufModel | CompressedModel)
    rules = Rules(options, model.parameters) if isinstance(model, GgufModel) else ModuleRules(options, model)
    importances = Importances(checkpoint, options.guide_files)
    model.fixed_bytes(model.parameters, None)  # A header that cannot be written is refused before the weights are read.
    chunks = sum(math.prod(parameter.shape) // CHUNK_WEIGHTS + 1 for parameter in model.parameters)
    foresee(
        lambda hessians: largest(
            [
                measuring_footprint(parameter, hessians and parameter.role != Role.EXACT)
                for parameter in model.parameters
            ]
        ),
        bookkeeping_bytes(4 * len(model.parameters), 2 * chunks),
    )
    survey = _survey(model, threads)
    _check_importances(survey, importances)
    blank = blank.model_copy(update={"guide_files": importances.files})

    ladder = [survey.menus(rules, budget) for budget in budgets]
    for budget, menus in zip(budgets, ladder, strict=True):
        _check_room(survey, budget, menus)
    formats = [{format for menu in menus for format in menu.formats} for menus in zip(*ladder, strict=True)]
    losses = weigh(survey.kept, formats, model.layers, importances, measure, threads)
    return [_decide(blank, survey, budget, menus, losses) for budget, menus in zip(budgets, ladder, strict=True)]


def _survey(model: GgufModel | CompressedModel, threads: int | None) -> _Survey:
    scans = scan([parameter.source for parameter in model.parameters], threads)
    for parameter in model.parameters:
        refuse_non_finite(
            parameter.source.name, scans[parameter.source.name].non_finite if parameter.standard_name else 0
        )
    merged = [parameter for parameter in model.parameters if is_copy_of_twin(parameter, scans)]
    kept, sets = [parameter for parameter in model.parameters if parameter not in merged], defaultdict(list)
    for place, parameter in enumerate(kept):
        sets[parameter.together or place].append(place)
    return _Survey(model, scans, kept, merged, list(sets.values()))


def _check_room(survey: _Survey, budget: Budget, menus: list[Allowed]) -> None:
    smallest = [survey.bytes_of(parameter, menu.formats[0]) for parameter, menu in zip(survey.kept, menus, strict=True)]
    least = sum(smallest) + survey.fixed_bytes(budget)
    if (limit := budget.limit(survey.weights)) is not None and limit < least:
        least = sum(smallest) + survey.model.fixed_bytes(survey.kept, 2 * least)  # Larger files have longer headers.
        embedding = next(
            size for parameter, size in zip(survey.kept, smallest, strict=True) if parameter.role == Role.EMBEDDING
        )
        floats = isinstance(survey.model, CompressedModel)
        budget.check_room(
            least, survey.weights, f", with {show_size(embedding)} of embedding, which cannot be packed" * floats
        )


def _check_importances(survey: _Survey, importances: Importances) -> None:
    matrices = [parameter for parameter in survey.kept if parameter.role != Role.EXACT]
    if importances.statistics:
        importances.statistics.check(survey.model, survey.scans, matrices)
    if importances.imatrix:
        inner = list(
            dict.fromkeys(parameter.standard_name or "" for parameter in matrices if parameter.layer is not None)
        )
        lacking = [name for name in inner if name not in importances.imatrix]
        if lacking == inner:
            raise InputError(f"{importances.imatrix.path}: it has none of this model's tensors; is it another model's?")
        if lacking:
            warn(f"{importances.imatrix.path} has nothing for {some(lacking)}, so they go by their weights alone")


def _decide(blank: Plan, survey: _Survey, budget: Budget, menus: list[Allowed], losses: list[Losses]) -> Plan:
    candidates = [
        [Candidate(format=f.name, bytes=survey.bytes_of(parameter, f), loss=loss.by_format[f]) for f in menu.formats]
        for parameter, menu, loss in zip(survey.kept, menus, losses, strict=True)
    ]
    options = [
        [
            Cost(sum(one.bytes for one in alike), sum(one.loss for one in alike))
            for alike in zip(*(candidates[place] for place in places), strict=True)
        ]
        for places in survey.sets
    ]
    limit, fixed = budget.limit(survey.weights), survey.fixed_bytes(budget)
    room = sum(max(menu).bytes for menu in options) if limit is None else limit - fixed
    picks = solve(options, room, slack=limit and limit // 100)
    price = marginal_value(options, picks)
    by_place = {place: pick for places, pick in zip(survey.sets, picks, strict=True) for place in places}
    chosen = [by_place[place] for place in range(len(menus))]

    tensors = {
        parameter.source.name: _entry(
            parameter, survey.scans[parameter.source.name], menu, loss, offered, offered[index], price
        )
        for parameter, menu, loss, offered, index in zip(survey.kept, menus, losses, candidates, chosen, strict=True)
    }
    for parameter in survey.merged:
        found = survey.scans[parameter.source.name]
        why = f"identical to {parameter.twin}, and stored once"
        tensors[parameter.source.name] = TensorPlan(
            decision="MERGED", why=why, twin=parameter.twin, shape=parameter.source.shape, bytes=0, scan=found
        )

    total = fixed + sum(menu[pick].bytes for menu, pick in zip(options, picks, strict=True))
    replaced = Counter(
        (offered[index].format, menu.instead_of, menu.why)
        for menu, offered, index in zip(menus, candidates, chosen, strict=True)
        if menu.instead_of
    )
    for (format, wanted, refusal), count in replaced.items():
        warn(f"{format} instead of {wanted} in {count} of the tensors: {refusal}")
    for parameter, menu, index in zip(survey.kept, menus, chosen, strict=True):
        if isinstance(picked := menu.formats[index], GroupFormat) and picked.bare:
            warn(
                f"{parameter.source.name} is FP8 in the file, but runtimes widen it as they load it, which adds "
                f"{show_size(survey.bytes_of(parameter, picked))} or more; --set 'embed_tokens=BF16' rules that out"
            )
    if limit is not None and total < 0.99 * limit:
        cause = "no larger format fits in the rest" if price else "no format on offer would lose less"
        warn(f"{budget} allows {show_size(limit)}, but the file takes only {show_size(total)}: {cause}")
    sizes = {"budget": str(budget), "budget_bytes": limit, "bytes": total, "weights": survey.weights}
    estimate = (
        float(f"{sum(entry.loss or 0 for entry in tensors.values()):.3g}") if blank.guide_files.statistics else None
    )
    losing = {"estimated_kl": estimate, "curve": curve_of(options, fixed)}
    return blank.model_copy(update={**sizes, **losing, "tensors": tensors, "dropped": survey.model.dropped}).signed()


def _entry(
    parameter: Parameter,
    found: Scan,
    menu: Allowed,
    losses: Losses,
    offered: list[Candidate],
    best: Candidate,
    price: float,
) -> TensorPlan:
    others = [one for one in offered if one is not best]
    second = min(others, key=lambda one: one.loss + price * one.bytes, default=None)
    copied = best.format == parameter.source.dtype or not parameter.source.numeric
    why = menu.why or (_comparison(best, second) if second else "the only format that its rows and values allow")
    return TensorPlan(
        decision="PRESERVE" if copied else "QUANTIZE",
        format=None if copied else best.format,
        guide=losses.guide,
        note=losses.note,
        why=f"chosen with the tensors that it is stored or run with; alone, {why}"
        if parameter.together and second
        else why,
        runner_up=second.format if second else None,
        shape=parameter.source.shape,
        dtype=parameter.source.dtype,
        bytes=best.bytes,
        loss=best.loss,
        candidates=tuple(offered) if parameter.source.numeric else (),
        scan=found,
    )


def _comparison(best: Candidate, second: Candidate) -> str:
    loss = f"{second.loss / best.loss:.3g}x the loss" if best.loss else "some loss" if second.loss else "no loss either"
    if second.bytes > best.bytes:
        return f"{second.format} has {loss} for {show_size(second.bytes - best.bytes)} more, better spent elsewhere"
    if second.bytes < best.bytes:
        return f"{second.format} has {loss} and saves only {show_size(best.bytes - second.bytes)}"
    return f"{second.format} has {loss} at the same size"
