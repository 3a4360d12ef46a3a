"""Scan, measure, solve, for a target with one format a tensor: from a model and budgets to a plan for each."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

from ..models.parameters import Parameter
from ..runtime.errors import InputError, some
from ..runtime.jobs import Resources
from ..runtime.needs import Needs
from ..runtime.observer import warn
from ..runtime.parallel import largest
from ..runtime.sizes import show_size
from ..sources.scan import CHUNK_WEIGHTS, Scan, refuse_non_finite, scan
from ..targets.target import FlatTarget
from .budget import Allowance, Budget
from .candidates import Rules
from .document import Candidate, Plan, TensorPlan
from .footprints import bookkeeping_bytes
from .importance import Importances
from .losses import Losses, weigh
from .measuring import Measure, measuring_footprint
from .menu import Choice, Menu, is_copy_of_twin
from .protocol import Planner
from .request import PlanOptions
from .solver import curve_of, marginal_value

_WORTH_PADDING = 0.97
"""Of the loss without it. Padding costs some speed, and the use of adapters."""
_PLAIN_REACH, _GUIDED_REACH = 1, 2
"""How many bits below a budget's level slow formats are tried. Without a guide, they would take most of the time."""
_FEW_BITS = 2.5
_FULL, _FULL_PRESET = 0.99, 0.97
"""Of a budget. A file that takes less gets a warning."""


class FlatPlanner(Planner):
    def __init__(self, target: FlatTarget, asked: PlanOptions, measure: Measure) -> None:
        self._target, self._asked, self._measure = target, asked, measure
        self._rules = Rules(asked, target)
        self._scans: dict[str, Scan] = {}
        if not target.parameters:
            target.model.language("planned")
        target.fixed_bytes(target.parameters, None)  # Refuses a header that cannot be written.

    @property
    def least_weights(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self._target.parameters if not parameter.twin)

    def needs(self, importances: Importances, hessians: bool) -> Needs:
        parameters = self._target.parameters
        steps = [
            measuring_footprint(
                parameter, importances.factor_bytes(parameter.shape) if hessians and parameter.role.matrix else 0
            )
            for parameter in parameters
        ]
        chunks = sum(math.prod(parameter.shape) // CHUNK_WEIGHTS + 1 for parameter in parameters)
        return Needs(shared_steps=(largest(steps),), bookkeeping=bookkeeping_bytes(4 * len(parameters), 2 * chunks))

    def _scan(self, resources: Resources) -> None:
        if self._scans:
            return
        parameters = self._target.parameters
        self._scans = scan([parameter.source for parameter in parameters], resources)
        for parameter in parameters:
            if parameter.standard_name:
                refuse_non_finite(parameter.source.name, self._scans[parameter.source.name].non_finite)
        self._kept = [parameter for parameter in parameters if not is_copy_of_twin(parameter, self._scans)]

    def check(self, budgets: Sequence[Budget], resources: Resources) -> None:
        self._scan(resources)
        self._guided = True
        for budget in budgets:
            self._menus(budget)

    def measured(
        self, budgets: Sequence[Budget], importances: Importances, resources: Resources
    ) -> Callable[[Budget], Plan]:
        self._scan(resources)
        self._importances, self._resources = importances, resources
        self._guided = bool(importances.files.paths)
        self._check_importances()
        ladder = {budget: self._menus(budget) for budget in budgets}
        formats = [
            {format for own in ladder.values() for menu in own for format in menu.formats(one)} for one in self._kept
        ]
        layers = max(one.layer or 0 for one in self._kept) + 1
        found = weigh(self._kept, formats, layers, self._importances, self._measure, self._resources)
        losses = {one.source.name: own for one, own in zip(self._kept, found, strict=True)}

        def plan(budget: Budget) -> Plan:
            return self._plan(
                _best([menu.solved(losses) for menu in ladder.get(budget) or self._menus(budget)]), losses
            )

        return plan

    @cached_property
    def _padded_targets(self) -> Sequence[FlatTarget]:
        return self._target.padded_variants()

    def _menus(self, budget: Budget) -> list[Menu]:
        """The least padded first. Refuses a budget, or a --set, that none of them can meet."""
        menus, errors = [], []
        for target in (self._target, *(self._padded_targets if self._asked.pads(budget) else ())):
            try:
                menus.append(Menu(target, self._rules, self._scans, budget))
            except InputError as error:
                errors.append(error)
        if not menus:
            raise errors[0]
        if not (fitting := [menu for menu in menus if menu.fits]):
            min(menus, key=lambda menu: menu.least_bytes).refuse()
        for menu in () if self._asked.format_names else fitting:
            menu.drop_slow_formats(_GUIDED_REACH if self._guided else _PLAIN_REACH)
            if not self._guided:
                menu.drop_formats_that_need_a_guide()
        if budget.type:
            return [min(menus, key=lambda menu: sum(bool(one.instead_of) for one in menu.allowed.values()))]
        return fitting

    def _check_importances(self) -> None:
        matrices = [one for one in self._kept if one.role.matrix]
        self._importances.match(self._scans, self._kept, matrices, self._resources)
        if imatrix := self._importances.imatrix:
            inner = list(dict.fromkeys(one.standard_name for one in matrices if one.layer is not None))
            if lacking := [name for name in inner if name not in imatrix]:
                warn(f"{imatrix.path} has nothing for {some(lacking)}, so they go by their weights alone")

    def _plan(self, choice: Choice, losses: dict[str, Losses]) -> Plan:
        (menu, items, picks), total = choice, choice.cost.bytes
        target, budget, limit, price = menu.target, menu.budget, menu.limit, marginal_value(items, picks)
        chosen = {one.source.name: pick for together, pick in zip(menu.sets, picks, strict=True) for one in together}

        tensors = {}
        for one in menu.kept:
            own = losses[name := one.source.name]
            measured = [
                Candidate(format=format.name, bytes=menu.bytes_of(one, format), loss=own.by_format[format])
                for format in menu.formats(one)
            ]
            tensors[name] = self._entry(one, menu.allowed[name].why, own, measured, chosen[name], price)
        for one in menu.merged:
            name = one.source.name
            tensors[name] = TensorPlan.merged_into(one.twin, shape=one.source.shape, scan=self._scans[name])
        self._warn_of_choices(menu, chosen)
        if limit is not None and total < (_FULL_PRESET if budget.preset else _FULL) * limit and not budget.kl:
            cause = "no larger format fits in the rest" if price else "no format on offer would lose less"
            warn(f"{budget} allows {show_size(limit)}, but the file takes only {show_size(total)}: {cause}")
        loss = float(f"{sum(entry.loss or 0 for entry in tensors.values()):.3g}")
        return Plan(
            target=target.name,
            source=target.source,
            target_options=target.labelled(budget.preset or budget.type, total - menu.fixed_bytes),
            guide_files=self._importances.files,
            budget=str(budget),
            budget_bytes=limit,
            bytes=total,
            overhead=budget.overhead if isinstance(budget, Allowance) else None,
            weights=menu.weights,
            padding=target.padding_note,
            estimated_kl=loss if self._importances.statistics else None,
            curve=curve_of(items, menu.fixed_bytes),
            tensors=tensors,
            dropped=target.dropped,
        ).signed()

    def _warn_of_choices(self, menu: Menu, chosen: dict[str, int]) -> None:
        replaced = Counter((one.formats[chosen[name]], one.instead_of, one.why) for name, one in menu.allowed.items())
        for (format, wanted, refusal), count in replaced.items():
            if wanted:
                warn(f"{format} instead of {wanted} in {count} of the tensors: {refusal}")
        formats = [menu.formats(one)[chosen[one.source.name]] for one in menu.kept]
        caveats = [*map(menu.target.caveat, menu.kept, formats), menu.target.padding_note]
        for caveat in filter(None, dict.fromkeys(caveats)):
            warn(caveat)
        if not self._guided and (count := sum(format.slow and format.bits < _FEW_BITS for format in formats)):
            warn(
                f"{menu.budget} leaves {count} of the tensors under {_FEW_BITS} bits a weight, where a model is seldom "
                "usable without statistics; add --calibrate or --stats"
            )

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


def _best(choices: Sequence[Choice]) -> Choice:
    """Each width that is padded must pay for itself."""
    return min(choices, key=lambda one: one.cost.loss / _WORTH_PADDING ** len(one.menu.target.options.padded or ()))


def _comparison(best: Candidate, second: Candidate) -> str:
    loss = f"{second.loss / best.loss:.3g}x the loss" if best.loss else "some loss" if second.loss else "no loss either"
    if second.bytes > best.bytes:
        return f"{second.format} has {loss} for {show_size(second.bytes - best.bytes)} more, better spent elsewhere"
    if second.bytes < best.bytes:
        return f"{second.format} has {loss} and saves only {show_size(best.bytes - second.bytes)}"
    return f"{second.format} has {loss} at the same size"
