"""From a plan's decisions to ops."""

from ..models import Model
from ..planning.document import Plan
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..targets import target_named, usual_target
from ..targets.target import FlatTarget, Target
from .flat_compiler import WHOLE_DECISIONS, flat_ops
from .ops import Ir
from .roll_compiler import roll_ops
from .verifier import value_types


def target_of_plan(plan: Plan, model: Model, implied: type[Target] | None = None) -> Target:
    """The plan's, else the one that the output's name implies, else the usual one for its model and decisions."""
    if not model.source.model:
        raise InputError("the plan names no checkpoint; give one with --model")
    trees = any(entry.decision not in WHOLE_DECISIONS for entry in plan.tensors.values())
    kind = target_named(plan.target) if plan.target else implied or usual_target(model, trees)
    return kind(model, plan.source or model.source, plan.target_options)


def compile_plan(plan: Plan, target: Target, resources: Resources) -> Ir:
    if isinstance(target, FlatTarget):
        ops, merged = flat_ops(plan, target, resources)
    else:
        ops, merged = roll_ops(plan, target.model, resources)
    value_types(ops, target.model)
    return Ir(
        target=target.name,
        source=target.source.model_copy(update={"model": target.model.source.model}),
        target_options=plan.target_options,
        guide_files=plan.guide_files,
        budget_bytes=plan.budget_bytes,
        merged=merged,
        ops=tuple(ops),
    )
