"""From a model and budgets to plans for one target. `plan`, `quantize` and `release` all go through it."""

import math
from collections.abc import Callable, Sequence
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

_FURTHER_BUDGET_SHARE = 0.5
"""Of the first budget's bookkeeping. Each further budget keeps only a plan, and then a journal and a record."""
_TRIAL_BITS = 4
"""Under --max-kl the size is not known, but few searches try nothing as large as this."""


def target_kind(model: Model, options: PlanOptions) -> type[Target]:
    return target_for(Path(), options.target) if options.target else usual_target(model)


def converter_for(model: Model, options: PlanOptions) -> Path | None:
    """llama.cpp's converter, if the target needs the standard spelling of a family that we lack."""
    kind = target_kind(model, options)
    options.for_target(kind)  # Refuses flags that the target has no use for, before a conversion is spent.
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
    """Picks the target's planner, turns presets and memories into bytes, and runs the search for --max-kl.

    Making one reads no weight. Closing it frees the model that --max-kl scores its trials against.
    """

    def __init__(
        self,
        model: Model,
        budgets: Sequence[Budget],
        options: PlanOptions,
        running: RunOptions,
        resources: Resources,
        will_calibrate: bool = False,
    ) -> None:
        super().__init__()
        self.target = open_target(model, options)
        self._budgets = [sized(budget, self.target) for budget in budgets]
        self._running = running
        self.given_statistics = Statistics(model, options.statistics_files)
        """From --stats or --imatrix, or else only the norms' gains."""
        self.has_hessians = will_calibrate or bool(options.stats)
        """By the time that it measures."""
        self._planner = self._planner_for(options)
        self._scorer: Scorer | None = None
        if any(budget.kl for budget in budgets):
            is_gguf = self.target.reader.runs_in_llama_cpp
            self._scorer = self.enter_context(scorer_for(model, is_gguf, None, running, resources))

    def _planner_for(self, options: PlanOptions) -> Planner:
        target = self.target
        if isinstance(target, TreeTarget):
            return RollPlanner(target, options, backend_to_measure(self._running, work={}))
        assert isinstance(target, FlatTarget)
        # `auto` picks a back end by the kind of work and its amount.
        work_kind: Kind = "samples" if self.has_hessians else "rounding"
        matrices = [tensor for tensor in target.model.tensors.values() if len(tensor.shape) > 1]
        sampled = sum(sampled_weights(math.prod(matrix.shape)) for matrix in matrices)
        backend = backend_to_measure(self._running, work={work_kind: SAMPLE_FORMATS * sampled})
        return FlatPlanner(target, options, backend.losses)

    def _expected_bytes(self, budget: Budget) -> int:
        weights = self._planner.least_weights
        if budget.type or budget.kl:
            bits = format_bits(budget.type) if budget.type else _TRIAL_BITS
            return int(bits * weights / 8)
        limit = max(budget.limit(weights) or 0, 0)
        return min(limit, 2 * weights)  # A generous budget is seldom filled beyond 16 bits a weight.

    @property
    def output_bytes(self) -> int:
        """A low estimate of all the artifacts' size, so that no job is refused for room that it would not use."""
        return sum(map(self._expected_bytes, self._budgets))

    @property
    def needs(self) -> Needs:
        """To plan and to run every budget. The artifacts' own room on the disk, `output_bytes`, is not in it."""
        needs = self._planner.needs(self.given_statistics, self.has_hessians)
        further_budgets = len(self._budgets) - 1
        needs = needs.then(Needs(bookkeeping=int(further_budgets * needs.bookkeeping * _FURTHER_BUDGET_SHARE)))
        if not self._scorer:
            return needs
        scoring = self._scorer.needs
        trial_bytes = max(self._expected_bytes(budget) for budget in self._budgets if budget.kl)
        # A trial is written on this host, even where there is a cluster.
        trial_steps = scoring.local_steps + needs.shared_steps
        return needs.then(replace(scoring, local_steps=trial_steps, scratch=scoring.scratch + trial_bytes))

    def check_budgets(self, resources: Resources) -> None:
        """Refuses a budget that cannot be met, before a calibration is spent on it."""
        self._planner.check(self._budgets, resources)

    def plans(self, statistics: Statistics, resources: Resources) -> list[Plan]:
        """Measures once, and makes a plan for each budget."""
        plan_for = self._planner.measure(self._budgets, statistics, resources)
        return [
            self._smallest_under_kl(budget, plan_for, statistics, resources) if budget.kl else plan_for(budget)
            for budget in self._budgets
        ]

    def _smallest_under_kl(
        self, budget: Budget, plan_for: Callable[[Budget], Plan], statistics: Statistics, resources: Resources
    ) -> Plan:
        def plan_quietly(trial_budget: Budget) -> Plan:
            with without_warnings():
                return plan_for(trial_budget)

        smallest = smallest_plan(budget, plan_quietly, lambda plan: self._measured_kl(plan, statistics, resources))
        plan_for(SizedBudget.of(budget, smallest.budget_bytes or 0))  # Once more, for the winner's warnings.
        return smallest

    def _measured_kl(self, plan: Plan, statistics: Statistics, resources: Resources) -> float:
        """From the journal, if an earlier run has tried this plan."""
        trials = resources.section("Trying sizes", statistics.files.digests)
        key = str(plan.signature)
        if key not in trials.done:
            trials.add(key, self._write_and_score(plan, statistics, resources))
        kl = math.inf if trials.done[key] is None else float(trials.done[key])
        note(f"{plan.budget}: {show_size(plan.bytes or 0)} has a KL of {kl:.3g}")
        return kl

    def _write_and_score(self, plan: Plan, statistics: Statistics, resources: Resources) -> float | None:
        """The KL divergence of the plan's artifact, which is not kept."""
        assert self._scorer
        target = self.target
        scratch = resources.journal.folder if resources.journal else None
        with temporary_folder(scratch) as folder, without_warnings():
            trial = Output(folder / f"trial{target.suffix}", type(target), (), force=False)
            local_running = replace(self._running, cluster=None)
            local_resources = replace(resources, journal=None, cluster=None)
            record = run_plan(plan, target, trial, local_running, local_resources, statistics)
            artifact_path = folder / record.artifacts[0].path if target.suffix else trial.path
            return self._scorer.score(open_artifact(artifact_path), scratch).artifacts[0].kl
