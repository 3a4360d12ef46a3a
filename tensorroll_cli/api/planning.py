"""One target on its way to plans. `plan`, `quantize` and `release` all go through it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..backends.protocol import SAMPLE_FORMATS, Kind
from ..calibration.scores import Scorer
from ..execution.options import RunOptions
from ..execution.output import Output
from ..formats import format_bits
from ..models import Model
from ..planning.budget import Budget, SizedBudget
from ..planning.document import Plan
from ..planning.measuring import sampled_weights
from ..planning.planner import FlatPlanner
from ..planning.protocol import Planner
from ..planning.request import PlanOptions
from ..planning.roll.planner import RollPlanner
from ..planning.smallest import smallest_plan
from ..runtime.files import temporary_folder
from ..runtime.jobs import Resources
from ..runtime.needs import Needs
from ..runtime.observer import note, without_warnings
from ..runtime.sizes import show_size
from ..statistics import Statistics
from ..targets import open_artifact, target_for, usual_target
from ..targets.target import FlatTarget, Target, TreeTarget
from .budgets import sized
from .converting import find_converter, lacks_family
from .evaluate import scorer_for
from .inputs import backend_to_measure
from .run import run_plan

_RUNG_SHARE = 2
"""Each further budget keeps a plan, and then a journal and a record: up to half the bookkeeping of one."""
_TRIAL_BITS = 4
"""Under --max-kl the size is not known, but few searches try nothing as large as this."""


def target_kind(model: Model, options: PlanOptions) -> type[Target]:
    return target_for(Path(), options.target) if options.target else usual_target(model)


def converter_for(model: Model, options: PlanOptions) -> Path | None:
    """None unless the target needs the standard spelling of a family that we lack."""
    kind = target_kind(model, options)
    options.for_target(kind)
    if kind.standard_spelling and lacks_family(model):
        return find_converter(model, options.converter)
    if options.converter:
        note("the converter is not needed for this model and target")
    return None


def open_target(model: Model, options: PlanOptions) -> Target:
    kind = target_kind(model, options)
    target = kind(model, model.source, options.for_target(kind))
    return target if options.carry == "off" else target.carrying()


class Planning(ExitStack):
    def __init__(
        self,
        model: Model,
        budgets: Sequence[Budget],
        options: PlanOptions,
        running: RunOptions,
        resources: Resources,
        calibrating: bool = False,
    ) -> None:
        """It reads no weight yet. With `calibrating`, statistics will be there by the time that it does."""
        super().__init__()
        self.target = open_target(model, options)
        self._budgets = [sized(budget, self.target) for budget in budgets]
        self._running = running
        self.statistics = Statistics(model, options.statistics_files)
        """Those that were given."""
        self._hessians = calibrating or bool(options.stats)
        self._planner = self._planner_for(options)
        self._scorer: Scorer | None = None
        if any(budget.kl for budget in budgets):
            is_gguf = self.target.reader.runs_in_llama_cpp
            self._scorer = self.enter_context(scorer_for(model, is_gguf, None, running, resources))

    def _planner_for(self, options: PlanOptions) -> Planner:
        target = self.target
        if isinstance(target, TreeTarget):
            return RollPlanner(target, options, backend_to_measure(self._running, {}))
        assert isinstance(target, FlatTarget)
        kind: Kind = "samples" if self._hessians else "rounding"
        matrices = [tensor for tensor in target.model.tensors.values() if len(tensor.shape) > 1]
        sampled = sum(sampled_weights(math.prod(matrix.shape)) for matrix in matrices)
        return FlatPlanner(target, options, backend_to_measure(self._running, {kind: SAMPLE_FORMATS * sampled}).losses)

    def _expected_bytes(self, budget: Budget) -> int:
        weights = self._planner.least_weights
        if budget.type or budget.kl:
            return int((format_bits(budget.type) if budget.type else _TRIAL_BITS) * weights / 8)
        return min(max(budget.limit(weights) or 0, 0), 2 * weights)

    @property
    def output_bytes(self) -> int:
        """About what the artifacts will take, and no more."""
        return sum(map(self._expected_bytes, self._budgets))

    @property
    def needs(self) -> Needs:
        """Of all but the artifacts' own room on the disk."""
        needs = self._planner.needs(self.statistics, self._hessians)
        further_budgets = (len(self._budgets) - 1) * needs.bookkeeping // _RUNG_SHARE
        needs = needs.then(Needs(bookkeeping=further_budgets))
        if not self._scorer:
            return needs
        scoring = self._scorer.needs
        trial_bytes = max(self._expected_bytes(budget) for budget in self._budgets if budget.kl)
        # A trial is written on this host, even where there is a cluster.
        trying = replace(scoring, local_steps=scoring.local_steps + needs.shared_steps)
        return needs.then(replace(trying, scratch=scoring.scratch + trial_bytes))

    def check_budgets(self, resources: Resources) -> None:
        self._planner.check(self._budgets, resources)

    def plans(self, statistics: Statistics, resources: Resources) -> list[Plan]:
        planned = self._planner.measured(self._budgets, statistics, resources)

        def quietly(budget: Budget) -> Plan:
            with without_warnings():
                return planned(budget)

        def plan_for(budget: Budget) -> Plan:
            if not budget.kl:
                return planned(budget)
            smallest = smallest_plan(budget, quietly, lambda plan: self._measured_kl(plan, statistics, resources))
            planned(SizedBudget.of(budget, smallest.budget_bytes or 0))  # For its warnings.
            return smallest

        return list(map(plan_for, self._budgets))

    def _measured_kl(self, plan: Plan, statistics: Statistics, resources: Resources) -> float:
        kept = resources.section("Trying sizes", statistics.files.digests)
        key = str(plan.signature)
        if key not in kept.done:
            kept.add(key, self._tried(plan, statistics, resources))
        kl = math.inf if kept.done[key] is None else float(kept.done[key])
        note(f"{plan.budget}: {show_size(plan.bytes or 0)} has a KL of {kl:.3g}")
        return kl

    def _tried(self, plan: Plan, statistics: Statistics, resources: Resources) -> float | None:
        """Writes the plan's artifact, and scores it."""
        assert self._scorer
        target, scratch = self.target, resources.journal.folder if resources.journal else None
        with temporary_folder(scratch) as folder, without_warnings():
            trial = Output(folder / f"trial{target.suffix}", type(target), (), force=False)
            here = replace(resources, journal=None, cluster=None)
            record = run_plan(plan, target, trial, replace(self._running, cluster=None), here, statistics)
            first = folder / record.artifacts[0].path if target.suffix else trial.path
            return self._scorer.score(open_artifact(first), scratch).artifacts[0].kl
