"""The plan: what each tensor becomes, and why."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator

from ..checkpoint import Source
from ..checkpoint.scan import Scan
from ..documents import Document, parse, read_json
from ..errors import InputError
from ..formats import FormatName
from ..targets.model import TargetOptions


def upper_case(name: object) -> object:
    return name.strip().upper() if isinstance(name, str) else name


Decision = Literal[
    "PRESERVE", "QUANTIZE", "FACTORIZE", "PRUNED", "MERGED", "ROUTED", "RECONSTRUCTED", "QUANTUM-ENCODED"
]


class Candidate(Document):
    format: FormatName
    bytes: int
    loss: float


class CostParams(Document):
    bits: int | None = None


class TensorPlan(Document):
    decision: Annotated[Decision, BeforeValidator(upper_case)]
    format: FormatName | None = None
    cost_params: CostParams | None = None
    # The rest explains and checks; editing it changes no bytes.
    why: str | None = None
    runner_up: FormatName | None = None
    twin: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    bytes: int | None = None
    loss: float | None = None
    candidates: tuple[Candidate, ...] = ()
    scan: Scan | None = None


class Plan(Document):
    plan_version: Literal[1] = 1
    target: str = "gguf"
    source: Source | None = None
    target_options: TargetOptions = TargetOptions()
    budget: str | None = None
    budget_bytes: int | None = None
    bytes: int | None = None
    """Of the finished file."""
    weights: int | None = None
    tensors: dict[str, TensorPlan]
    dropped: dict[str, str] = {}

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Accepts the short form too: tensor names and their decisions, with nothing around them."""
        data = read_json(Path(path), unique_keys=True)
        if "plan_version" in data or "tensors" in data:
            return parse(cls, data, path)
        if "ops" in data:
            raise InputError(f"{path}: it has ops, so it is not a plan; give the file that `plan` wrote")
        return parse(cls, {"tensors": data}, path)
