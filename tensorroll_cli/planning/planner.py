"""Scan, measure, solve, for a target with one format a tensor: from a model and budgets to a plan for each."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from ..models.parameters import Parameter
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..runtime.needs import Needs
from ..runtime.parallel import largest
from ..sources.scan import CHUNK_WEIGHTS, Scan, refuse_non_finite, scan
from ..statistics import Statistics
from ..targets.target import FlatTarget
from .budget import Budget
from .candidates import Rules
from .document import Plan
from .explaining import explained_plan
from .footprints import bookkeeping_bytes
from .losses import measure_losses
from .measuring import Measure, measuring_footprint
from .offer import Offer, is_copy_of_twin
from .protocol import Planner, Solution
from .request import FormatOptions

_WORTH_PADDING = 0.97
"""Of the loss without it. Padding costs some speed, and the use of adapters."""
_PLAIN_REACH, _REACH_WITH_STATISTICS = 1, 2
"""How many bits below a budget's level slow formats are tried. Without statistics, they would take most of the time."""


class FlatPlanner(Planner):
    def __init__(self, target: FlatTarget, asked: FormatOptions, encode_sample: Measure) -> None:
        self._target, self._asked, self._encode_sample = target, asked, encode_sample
        self._rules = Rules(asked, target)
        self._scans: dict[str, Scan] = {}
        if not target.parameters:
            target.model.language("planned")  # Refuses an unknown family, and says why.
        target.fixed_bytes(target.parameters, None)  # Refuses a header that cannot be written.

    @property
    def least_weights(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self._target.parameters if not parameter.twin)

    def needs(self, statistics: Statistics, hessians: bool) -> Needs:
        def factor_bytes(parameter: Parameter) -> int:
            return statistics.factor_bytes(parameter.shape) if hessians and parameter.role.matrix else 0

        parameters = self._target.parameters
        step = largest([measuring_footprint(parameter, factor_bytes(parameter)) for parameter in parameters])
        chunks = sum(math.prod(parameter.shape) // CHUNK_WEIGHTS + 1 for parameter in parameters)
        return Needs(shared_steps=(step,), bookkeeping=bookkeeping_bytes(4 * len(parameters), 2 * chunks))

    def _scan(self, resources: Resources) -> None:
        if self._scans:
            return
        parameters = self._target.parameters
        self._scans = scan([parameter.source for parameter in parameters], resources)
        for parameter in parameters:
            if parameter.standard_name:
                refuse_non_finite(parameter.source.name, self._scans[parameter.source.name].non_finite)

    def check(self, budgets: Sequence[Budget], resources: Resources) -> None:
        self._scan(resources)
        for budget in budgets:
            self._offers(budget, has_statistics=True)

    def measure(
        self, budgets: Sequence[Budget], statistics: Statistics, resources: Resources
    ) -> Callable[[Budget], Plan]:
        self._scan(resources)
        kept = [parameter for parameter in self._target.parameters if not is_copy_of_twin(parameter, self._scans)]
        statistics.match(self._scans, [parameter for parameter in kept if parameter.role.matrix], resources)
        has_statistics = bool(statistics.files.paths)
        offers_by_budget = {budget: self._offers(budget, has_statistics) for budget in budgets}
        every_offer = [offer for offers in offers_by_budget.values() for offer in offers]
        formats = [{format for offer in every_offer for format in offer.formats(parameter)} for parameter in kept]
        losses = measure_losses(kept, formats, statistics, self._encode_sample, resources)

        def plan(budget: Budget) -> Plan:
            offers = offers_by_budget.get(budget) or self._offers(budget, has_statistics)
            offer, solution = min(((offer, offer.solved(losses)) for offer in offers), key=_loss_with_padding)
            return explained_plan(offer, solution, losses, self._scans, statistics)

        return plan

    @cached_property
    def _padded_targets(self) -> Sequence[FlatTarget]:
        return self._target.padded_variants()

    def _offers(self, budget: Budget, has_statistics: bool) -> list[Offer]:
        """The least padded first. Refuses a budget, or a --set, that none of them can meet."""
        offers, errors = [], []
        for target in (self._target, *(self._padded_targets if self._asked.pads(budget) else ())):
            try:
                offers.append(Offer(target, self._rules, self._scans, budget))
            except InputError as error:
                errors.append(error)
        if not offers:
            raise errors[0]
        fitting = [offer for offer in offers if offer.fits]
        if not fitting:
            min(offers, key=lambda offer: offer.least_bytes).refuse()
        if not self._asked.format_names:
            for offer in fitting:
                offer.drop_slow_formats(_REACH_WITH_STATISTICS if has_statistics else _PLAIN_REACH)
                if not has_statistics:
                    offer.drop_formats_that_need_statistics()
        return [min(offers, key=lambda offer: offer.substitutions)] if budget.type else fitting


def _loss_with_padding(solved: tuple[Offer, Solution]) -> float:
    """Each width that is padded must pay for itself."""
    offer, solution = solved
    return solution.cost.loss / _WORTH_PADDING ** len(offer.target.options.padded or ())
