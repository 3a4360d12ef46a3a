"""What the planners of all targets share: each scans, measures, and then solves for any number of budgets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from ..runtime.jobs import Resources
from ..runtime.journal import Section
from ..runtime.needs import Needs
from ..runtime.observer import warn
from ..runtime.sizes import show_size
from ..statistics import Statistics
from ..targets.target import Target
from .budget import Budget, SizedBudget
from .document import Plan, TensorPlan
from .solver import Cost, curve_of, solve

_FULL, _FULL_PRESET = 0.99, 0.97
"""Of a budget. A file that takes less gets a warning."""


class Planner(ABC):
    """Making one reads no weight."""

    @property
    @abstractmethod
    def least_weights(self) -> int:
        """How many weights the artifact will hold, if every tensor that may be a tied copy proves to be one."""

    @abstractmethod
    def needs(self, statistics: Statistics, hessians: bool) -> Needs:
        """To plan for one budget and to run that plan. `hessians` says that there are some, or that there will be."""

    @abstractmethod
    def check(self, budgets: Sequence[Budget], resources: Resources) -> None:
        """Refuses what planning would, before a calibration is spent on it."""

    @abstractmethod
    def measure(
        self, budgets: Sequence[Budget], statistics: Statistics, resources: Resources
    ) -> Callable[[Budget], Plan]:
        """Measures the candidates that these budgets need, and returns a function that plans one of them.

        If a --max-kl is among them, every candidate is measured, and the function takes any size.
        """


def measuring_section(statistics: Statistics, resources: Resources) -> Section:
    name = "Measuring with statistics" if statistics.are_measured else "Measuring"
    return resources.section(name, statistics.files.digests)


class Solution(NamedTuple):
    """The candidates that the solver picked under one budget."""

    items: list[list[Cost]]
    """For each thing that is decided, what its candidates cost."""
    picks: list[int]
    """An index into each item."""
    fixed_bytes: int
    """What the file takes whatever is picked, such as its header."""
    limit: int | None

    @classmethod
    def within(cls, limit: int | None, items: list[list[Cost]], fixed_bytes: int) -> Self:
        room = sum(max(costs).bytes for costs in items) if limit is None else limit - fixed_bytes
        return cls(items, solve(items, room, slack=limit and limit // 100), fixed_bytes, limit)

    @property
    def cost(self) -> Cost:
        chosen = [costs[pick] for costs, pick in zip(self.items, self.picks, strict=True)]
        return Cost(self.fixed_bytes + sum(cost.bytes for cost in chosen), sum(cost.loss for cost in chosen))

    def warn_if_short(self, budget: Budget, cause: str) -> None:
        size, full = self.cost.bytes, _FULL_PRESET if budget.preset else _FULL
        if self.limit is not None and size < full * self.limit and not budget.kl:
            warn(f"{budget} allows {show_size(self.limit)}, but the file takes only {show_size(size)}: {cause}")

    def plan(
        self, budget: Budget, target: Target, statistics: Statistics, tensors: dict[str, TensorPlan], weights: int
    ) -> Plan:
        size, loss = self.cost
        return Plan(
            target=target.name,
            source=target.source,
            target_options=target.labelled(budget.preset or budget.type, size - self.fixed_bytes),
            guide_files=statistics.files,
            budget=str(budget),
            budget_bytes=self.limit,
            bytes=size,
            overhead=budget.overhead if isinstance(budget, SizedBudget) else None,
            weights=weights,
            padding=target.padding_note,
            estimated_kl=float(f"{loss:.3g}") if statistics.are_measured else None,
            curve=curve_of(self.items, self.fixed_bytes),
            tensors=tensors,
            dropped=target.dropped,
        ).signed()
