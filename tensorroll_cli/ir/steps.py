"""The ops that make a tensor's layout steps."""

from collections.abc import Iterable

from ..models.steps import Step
from ..runtime.documents import parse
from .ops import OPS, AnyOp


def step_ops(steps: Iterable[Step], value: str, name: str, origin: object) -> list[AnyOp]:
    """Each reads the one before it, and the first reads `value`. Their results are named after `name`."""
    ops: list[AnyOp] = []
    for step in steps:
        result = f"{name}:{step.label}"
        ops.append(parse(OPS[step.op], {"inputs": (value,), "outputs": (result,), "params": step.params}, origin))
        value = result
    return ops
