"""From a plan to ops."""

from pathlib import Path

from ..ir.compiler import compile_plan
from ..ir.ops import Ir
from ..planning.document import Plan
from .inputs import Model, open_checkpoint


def build_ir(plan: Plan | str | Path, model: Model | None = None) -> Ir:
    """Compiles a plan, or a plan's file, to ops that name no back end."""
    plan = plan if isinstance(plan, Plan) else Plan.read(plan)
    return compile_plan(plan, open_checkpoint(model, plan.source))
