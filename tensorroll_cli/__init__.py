"""Name a safetensors checkpoint and a size; get the best model that fits."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.7.0"
__all__ = [
    "Budget",
    "PlanOptions",
    "RunOptions",
    "TensorRoll",
    "TensorRollError",
    "build_ir",
    "calibrate",
    "evaluate",
    "load",
    "load_model",
    "load_tokenizer",
    "lower",
    "plan",
    "quantize",
    "release",
    "restore",
    "run",
    "verify",
]

_HOMES = {
    "Budget": "planning.budget",
    "PlanOptions": "planning.request",
    "RunOptions": "execution.options",
    "TensorRoll": "api.tensor_roll",
    "TensorRollError": "runtime.errors",
    "load_tokenizer": "api.load_model",
}

if TYPE_CHECKING:
    from .api.build_ir import build_ir
    from .api.calibrate import calibrate
    from .api.evaluate import evaluate
    from .api.load import load
    from .api.load_model import load_model, load_tokenizer
    from .api.lower import lower
    from .api.plan import plan
    from .api.quantize import quantize
    from .api.release import release
    from .api.restore import restore
    from .api.run import run
    from .api.tensor_roll import TensorRoll
    from .api.verify import verify
    from .execution.options import RunOptions
    from .planning.budget import Budget
    from .planning.request import PlanOptions
    from .runtime.errors import TensorRollError
else:

    def __getattr__(name: str) -> object:
        # On first use, so that `tensorroll --help` never waits for NumPy.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("." + _HOMES.get(name, f"api.{name}"), __name__), name)
