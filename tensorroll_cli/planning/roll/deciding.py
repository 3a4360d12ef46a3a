"""From the measured candidates of every band to a plan of trees."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from ...runtime.observer import note
from ...runtime.sizes import show_size
from ...sources.scan import Scan
from ...sources.tensor import Tensor
from ...sources.windows import Slices
from ...statistics import Statistics
from ...statistics.references import StatisticsRef
from ...targets.target import TreeTarget
from ..budget import Budget
from ..document import Plan, TensorPlan
from ..protocol import Solution
from ..solver import Cost
from .bands import Band, Packed
from .survey import why_exact
from .tree import of_bands

_EVEN_SHARE = 0.25
"""Of the loss without statistics, this much counts each tensor alike: a small one can matter as much as a large one."""


@dataclass(frozen=True)
class Decider:
    """Makes a plan for any budget, from one measurement."""

    target: TreeTarget
    statistics: Statistics
    scans: Mapping[str, Scan]
    references: Mapping[str, StatisticsRef]
    copies: Mapping[Tensor, list[Tensor]]
    """The tensors that are stored, each with those that are identical to it."""

    @cached_property
    def _weights(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.copies)

    def plan(self, budget: Budget, measured: Mapping[Band, Packed]) -> Plan:
        calibrated = {band.tensor for band, packed in measured.items() if packed.calibrated}
        scales = self._scales(measured, calibrated)
        items = [packed.options(scales[band.tensor]) for band, packed in measured.items()]
        fixed_bytes, limit = self.target.fixed_bytes, budget.limit(self._weights)
        if limit is not None and self.target.carried_bytes > limit // 100:
            carried = show_size(self.target.carried_bytes)
            note(f"the config and the tokenizer take {carried}; --carry off spends that on the weights")
        budget.check_room(fixed_bytes + sum(costs[0].bytes for costs in items), self._weights)
        solution = Solution.within(limit, items, fixed_bytes)

        parts = defaultdict[Tensor, dict[Slices | None, TensorPlan]](dict)
        for (band, packed), costs, pick in zip(measured.items(), items, solution.picks, strict=True):
            why = self._rule_for(band) or _next_best(packed, costs, pick)
            entry = _scaled(packed.entry(pick), scales[band.tensor])
            parts[band.tensor][band.slices] = entry.model_copy(update={"why": why})
        entries = {}
        for tensor, copies in self.copies.items():
            facts = {"shape": tensor.shape, "dtype": tensor.dtype, "scan": self.scans[tensor.name]}
            guide = {"guide": self.references[tensor.name] if tensor in calibrated else None}
            entries[tensor.name] = of_bands(tensor.shape, parts[tensor]).model_copy(update=facts | guide).signed()
            entries |= {copy.name: TensorPlan.merged_into(tensor.name, **facts).signed() for copy in copies}
        solution.warn_if_short(budget, "nothing better fits")
        in_order = {name: entries[name] for name in self.target.model.tensors}
        return solution.plan(budget, self.target, self.statistics, in_order, self._weights)

    def _rule_for(self, band: Band) -> str | None:
        """The reason, where a rule has decided and not the solver."""
        if band.search:
            return band.search.why
        return why_exact(band.tensor, self.scans[band.tensor.name]) or "it was asked for"

    def _scales(self, measured: Mapping[Band, Packed], calibrated: set[Tensor]) -> dict[Tensor, float]:
        """From a tensor's own losses to the plan's: estimates of KL divergence, or a mean of relative errors."""
        energies = defaultdict[Tensor, float](float)
        for band, packed in measured.items():
            energies[band.tensor] += packed.energy
        if self.statistics.are_measured and calibrated:
            # What the statistics say nothing of is taken to matter as much as anything that they do.
            most = max(energies[tensor] for tensor in calibrated)
            return {tensor: 1 if tensor in calibrated else most / (energy or 1) for tensor, energy in energies.items()}
        even = _EVEN_SHARE / max(sum(map(bool, energies.values())), 1)
        shares = {tensor: even + (1 - _EVEN_SHARE) * math.prod(tensor.shape) / self._weights for tensor in energies}
        return {tensor: shares[tensor] / (energy or 1) for tensor, energy in energies.items()}


def _scaled(entry: TensorPlan, scale: float) -> TensorPlan:
    halves = entry.halves and tuple(_scaled(half, scale) for half in entry.halves)
    return entry.model_copy(update={"loss": float(f"{(entry.loss or 0) * scale:.5g}"), "halves": halves})


def _next_best(packed: Packed, costs: list[Cost], pick: int) -> str:
    best = costs[pick]
    if not best.loss:
        return "the smallest that loses nothing"
    if pick + 1 == len(costs):
        return "the least loss on offer"
    larger, decision = costs[pick + 1], packed.entry(pick + 1).decision
    more = show_size(larger.bytes - best.bytes)
    return f"the next larger, {decision}, has {larger.loss / best.loss:.3g}x the loss for {more} more"
