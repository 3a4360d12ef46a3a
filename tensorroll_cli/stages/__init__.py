"""The stages of the one road, as functions: plan, build_ir, lower, run."""

from ..errors import TensorRollError
from ..execution.options import RunOptions
from ..planning.request import Budget, PlanOptions
from .building import build_ir, lower, restore, run
from .deciding import plan, write_plans
from .inputs import open_checkpoint, read_stage
from .judging import calibrate, evaluate, verify
from .whole import quantize

__all__ = [
    "Budget",
    "PlanOptions",
    "RunOptions",
    "TensorRollError",
    "build_ir",
    "calibrate",
    "evaluate",
    "lower",
    "open_checkpoint",
    "plan",
    "quantize",
    "read_stage",
    "restore",
    "run",
    "verify",
    "write_plans",
]
