"""From budgets of every kind to plans. Some need the model's shapes to become a size, and some need measurements."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..calibration import require_extra
from ..execution.options import RunOptions
from ..planning.budget import Allowance, Budget
from ..planning.document import Plan
from ..planning.planner import FlatPlanner
from ..planning.roll.planner import RollPlanner
from ..planning.smallest import smallest_plan
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..runtime.observer import note, unheard, warn
from ..runtime.sizes import show_size
from ..targets import preset_bytes
from ..targets.target import Target
from .evaluate import scored
from .run import run_plan


def sized(budget: Budget, target: Target) -> Budget:
    """Also refuses one that cannot be worked out for this target, or on this host."""
    if budget.preset:
        return Allowance.of(budget, preset_bytes(target, budget.preset))
    if budget.memory is not None:
        if not (beside := target.overhead(budget.context)):
            raise InputError(f"--fit counts llama.cpp's memory, which does not run a {target.noun}; give --size")
        if beside.trained and beside.context > beside.trained:
            warn(f"--context {beside.context} is more than the {beside.trained} tokens that the model was trained on")
        return Allowance.of(budget, budget.memory - beside.bytes, beside)
    if budget.kl:
        if not (target.model.is_language_model or target.model.converted):
            raise InputError(f"{budget}: only a causal language model has a KL divergence; give --size or --bits")
        if target.model.converted is None:
            require_extra()
    return budget


def plans_for(
    planner: FlatPlanner | RollPlanner,
    budgets: Sequence[Budget],
    target: Target,
    running: RunOptions,
    resources: Resources,
) -> list[Plan]:
    planned = planner.measured(budgets)

    def quietly(budget: Budget) -> Plan:
        with unheard():
            return planned(budget)

    def plan_for(budget: Budget) -> Plan:
        if not budget.kl:
            return planned(budget)
        found = smallest_plan(budget, quietly, lambda plan: _measured_kl(plan, target, running, resources))
        planned(Allowance.of(budget, found.budget_bytes or 0))  # For its warnings.
        return found

    return list(map(plan_for, budgets))


def _measured_kl(plan: Plan, target: Target, running: RunOptions, resources: Resources) -> float:
    guides = {file.path: str(file.digest) for file in (plan.guide_files.statistics, plan.guide_files.imatrix) if file}
    kept, journal = resources.section("Trying sizes", guides), resources.journal
    if (key := str(plan.signature)) not in kept.done:
        if journal:
            journal.folder.mkdir(exist_ok=True)
        with TemporaryDirectory(prefix="trial-", dir=journal.folder if journal else None) as folder, unheard():
            path, here = Path(folder, f"trial{target.suffix}"), replace(running, cluster=None)
            record = run_plan(plan, target, path, here, replace(resources, journal=None, cluster=None))
            first = path.with_name(record.artifacts[0].path) if target.suffix else path
            kept.add(key, scored([first], target.model, None, here, None, Path(folder)).artifacts[0].kl)
    kl = math.inf if kept.done[key] is None else float(kept.done[key])
    note(f"{plan.budget}: {show_size(plan.bytes or 0)} has a KL of {kl:.3g}")
    return kl
