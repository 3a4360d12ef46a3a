"""Scan, measure, solve, for a target with one format a tensor: from a model and budgets to a plan for each."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..formats.protocol import RowFormat
from ..models.parameters import EMBEDDING, Parameter
from ..runtime.errors import InputError, some
from ..runtime.jobs import Resources
from ..runtime.memory import Footprint
from ..runtime.observer import warn
from ..runtime.parallel import largest
from ..runtime.sizes import rounded, show_size
from ..sources.scan import CHUNK_WEIGHTS, Scan, refuse_non_finite, scan
from ..targets.target import Candidates, FlatTarget
from .candidates import Rules
from .document import Candidate, Plan, TensorPlan
from .footprints import Foresee, bookkeeping_bytes
from .importance import Importances
from .losses import Losses, weigh
from .measuring import Measure, measuring_footprint
from .request import Budget, PlanOptions
from .solver import Cost, curve_of, marginal_value, solve

_Allowed = dict[str, Candidates]
"""By source tensor."""


def is_copy_of_twin(parameter: Parameter, scans: dict[str, Scan]) -> bool:
    return parameter.twin in scans and scans[parameter.twin].chunks == scans[parameter.source.name].chunks


class FlatPlanner:
    def __init__(
        self, target: FlatTarget, asked: PlanOptions, measure: Measure, resources: Resources, foresee: Foresee
    ) -> None:
        self._target, self._measure, self._resources, parameters = target, measure, resources, target.parameters
        self._rules, self._importances = (
            Rules(asked, target),
            Importances(target.model, asked.guide_files, resources.shelf),
        )
        if not parameters:
            target.model.language("planned")
        target.fixed_bytes(parameters, None)  # A header that cannot be written is refused before the weights are read.
        chunks = sum(math.prod(one.shape) // CHUNK_WEIGHTS + 1 for one in parameters)

        def footprint(one: Parameter, hessians: bool) -> Footprint:
            return measuring_footprint(
                one, self._importances.factor_bytes(one.shape) if hessians and one.role.matrix else 0
            )

        foresee(
            lambda hessians: largest([footprint(one, hessians) for one in parameters]),
            bookkeeping_bytes(4 * len(parameters), 2 * chunks),
        )
        self._scans = scans = scan([one.source for one in parameters], resources)
        for one in parameters:
            refuse_non_finite(one.source.name, scans[one.source.name].non_finite if one.standard_name else 0)
        self._merged = [one for one in parameters if is_copy_of_twin(one, scans)]
        self._kept, sets = [one for one in parameters if not is_copy_of_twin(one, scans)], defaultdict(list)
        for place, one in enumerate(self._kept):
            sets[target.together(one) or place].append(one)
        self._sets = list(sets.values())
        self._weights = sum(math.prod(one.shape) for one in self._kept)
        self._check_importances()

    def plans(self, budgets: Sequence[Budget]) -> list[Plan]:
        """All budgets share one scan and one measurement."""
        ladder = list(map(self._allowed, budgets))
        formats = [{format for allowed in ladder for format in self._formats(one, allowed)} for one in self._kept]
        layers = max(one.layer or 0 for one in self._kept) + 1
        found = weigh(self._kept, formats, layers, self._importances, self._measure, self._resources)
        losses = {one.source.name: own for one, own in zip(self._kept, found, strict=True)}
        return [self._decide(budget, allowed, losses) for budget, allowed in zip(budgets, ladder, strict=True)]

    def _check_importances(self) -> None:
        matrices = [one for one in self._kept if one.role.matrix]
        self._importances.match(self._scans, self._kept, matrices, self._resources)
        if imatrix := self._importances.imatrix:
            inner = list(dict.fromkeys(one.standard_name for one in matrices if one.layer is not None))
            if (lacking := [name for name in inner if name not in imatrix]) == inner:
                raise InputError(f"{imatrix.path}: it has none of this model's tensors; is it another model's?")
            if lacking:
                warn(f"{imatrix.path} has nothing for {some(lacking)}, so they go by their weights alone")

    def _formats(self, parameter: Parameter, allowed: _Allowed) -> list[RowFormat]:
        return list(map(self._target.formats(parameter).__getitem__, allowed[parameter.source.name].formats))

    def _bytes(self, parameter: Parameter, format: RowFormat) -> int:
        size = format.bytes_of(parameter.shape) if parameter.source.numeric else parameter.source.bytes
        return rounded(size, self._target.alignment)

    def _allowed(self, budget: Budget) -> _Allowed:
        """Refuses a budget that their smallest formats do not fit."""
        target, allowed = self._target, _Allowed()
        for together in self._sets:
            names = [one.source.name for one in together]
            twins = [other.source.name for other in self._merged if other.twin in names]
            known = [name for one in together for name in one.source_names]
            extreme = max(self._scans[name].largest for name in names)
            allowed |= dict.fromkeys(names, self._rules.candidates(together, known + twins, extreme, budget))
        sizes = [self._bytes(one, self._formats(one, allowed)[0]) for one in self._kept]
        least = sum(sizes) + target.fixed_bytes(self._kept, limit := budget.limit(self._weights))
        if limit is not None and limit < least:
            least = sum(sizes) + target.fixed_bytes(self._kept, 2 * least)  # Larger files have longer headers.
            unpacked = [
                f", with {show_size(size)} of embedding, which cannot be packed"
                for one, size in zip(self._kept, sizes, strict=True)
                if one.role == EMBEDDING and min(format.bits for format in target.formats(one).values()) >= 8
            ]
            budget.check_room(least, self._weights, "".join(unpacked))
        return allowed

    def _decide(self, budget: Budget, allowed: _Allowed, losses: dict[str, Losses]) -> Plan:
        target, measured = self._target, dict[str, list[Candidate]]()
        for one in self._kept:
            by_format = losses[one.source.name].by_format
            measured[one.source.name] = [
                Candidate(format=format.name, bytes=self._bytes(one, format), loss=by_format[format])
                for format in self._formats(one, allowed)
            ]
        items = [
            [
                Cost(sum(one.bytes for one in alike), sum(one.loss for one in alike))
                for alike in zip(*(measured[one.source.name] for one in together), strict=True)
            ]
            for together in self._sets
        ]
        fixed = target.fixed_bytes(self._kept, limit := budget.limit(self._weights))
        room = sum(max(costs).bytes for costs in items) if limit is None else limit - fixed
        picks = solve(items, room, slack=limit and limit // 100)
        price = marginal_value(items, picks)
        total = fixed + sum(costs[pick].bytes for costs, pick in zip(items, picks, strict=True))
        chosen = {one.source.name: pick for together, pick in zip(self._sets, picks, strict=True) for one in together}

        tensors = {}
        for one in self._kept:
            name = one.source.name
            tensors[name] = self._entry(one, allowed[name].why, losses[name], measured[name], chosen[name], price)
        for one in self._merged:
            name = one.source.name
            tensors[name] = TensorPlan.merged_into(one.twin, shape=one.source.shape, scan=self._scans[name])
        self._warn_of_choices(allowed, chosen)
        if limit is not None and total < 0.99 * limit:
            cause = "no larger format fits in the rest" if price else "no format on offer would lose less"
            warn(f"{budget} allows {show_size(limit)}, but the file takes only {show_size(total)}: {cause}")
        loss = float(f"{sum(entry.loss or 0 for entry in tensors.values()):.3g}")
        return Plan(
            target=target.name,
            source=target.source,
            target_options=target.options,
            guide_files=self._importances.files,
            budget=str(budget),
            budget_bytes=limit,
            bytes=total,
            weights=self._weights,
            estimated_kl=loss if self._importances.statistics else None,
            curve=curve_of(items, fixed),
            tensors=tensors,
            dropped=target.dropped,
        ).signed()

    def _warn_of_choices(self, allowed: _Allowed, chosen: dict[str, int]) -> None:
        replaced = Counter((one.formats[chosen[name]], one.instead_of, one.why) for name, one in allowed.items())
        for (format, wanted, refusal), count in replaced.items():
            if wanted:
                warn(f"{format} instead of {wanted} in {count} of the tensors: {refusal}")
        for one in self._kept:
            if caveat := self._target.caveat(one, self._formats(one, allowed)[chosen[one.source.name]]):
                warn(caveat)

    def _entry(
        self, parameter: Parameter, why: str | None, losses: Losses, measured: list[Candidate], pick: int, price: float
    ) -> TensorPlan:
        source, best = parameter.source, measured[pick]
        second = min(measured[:pick] + measured[pick + 1 :], key=lambda one: one.loss + price * one.bytes, default=None)
        copied = best.format == source.dtype or not source.numeric
        why = why or (_comparison(best, second) if second else "the only format that its rows and values allow")
        if second and self._target.together(parameter):
            why = f"chosen with the tensors that it is stored or run with; alone, {why}"
        return TensorPlan(
            decision="PRESERVE" if copied else "QUANTIZE",
            format=None if copied else best.format,
            guide=losses.guide,
            note=losses.note,
            why=why,
            runner_up=second.format if second else None,
            shape=source.shape,
            dtype=source.dtype,
            bytes=best.bytes,
            loss=best.loss,
            candidates=tuple(measured) if source.numeric else (),
            scan=self._scans[source.name],
        )


def _comparison(best: Candidate, second: Candidate) -> str:
    loss = f"{second.loss / best.loss:.3g}x the loss" if best.loss else "some loss" if second.loss else "no loss either"
    if second.bytes > best.bytes:
        return f"{second.format} has {loss} for {show_size(second.bytes - best.bytes)} more, better spent elsewhere"
    if second.bytes < best.bytes:
        return f"{second.format} has {loss} and saves only {show_size(best.bytes - second.bytes)}"
    return f"{second.format} has {loss} at the same size"
