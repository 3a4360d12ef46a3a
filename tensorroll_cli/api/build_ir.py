"""From a plan to ops."""

from pathlib import Path

from ..ir.compiler import compile_plan, target_of_plan
from ..ir.ops import Ir
from ..planning.document import Plan
from ..runtime.jobs import Resources
from .inputs import AnyModel, open_model


def build_ir(plan: Plan | str | Path, model: AnyModel | None = None) -> Ir:
    """Compiles a plan, or a plan's file, to ops that name no back end."""
    plan = plan if isinstance(plan, Plan) else Plan.read(plan)
    return compile_plan(plan, target_of_plan(plan, open_model(model, plan.source)), Resources())
