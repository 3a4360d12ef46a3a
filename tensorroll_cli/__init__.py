"""Name a safetensors checkpoint and a size; get the best model that fits."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Budget",
    "PlanOptions",
    "RunOptions",
    "TensorRoll",
    "TensorRollError",
    "build_ir",
    "calibrate",
    "evaluate",
    "lower",
    "plan",
    "quantize",
    "restore",
    "run",
    "verify",
]

if TYPE_CHECKING:
    from .stages import (
        Budget,
        PlanOptions,
        RunOptions,
        TensorRollError,
        build_ir,
        calibrate,
        evaluate,
        lower,
        plan,
        quantize,
        restore,
        run,
        verify,
    )
    from .tensor_roll import TensorRoll
else:

    def __getattr__(name: str) -> object:
        # On first use, so that `tensorroll --help` never waits for NumPy.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".tensor_roll" if name == "TensorRoll" else ".stages", __name__), name)
