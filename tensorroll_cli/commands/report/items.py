"""The tensors of each kind of document, with as much as it says of their formats and sizes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...api.inputs import open_model
from ...formats import FORMATS, format_bits
from ...ir.ops import Emit, Ir, Quantize
from ...ir.program import ProgramOutput
from ...ir.verifier import value_types
from ...planning.document import Plan, TensorPlan
from ...runtime.errors import InputError
from ...sources.tensor import DTYPE_BITS
from ..trees import Node, plan_nodes, whole_node
from .facts import TensorFacts


def whole_item(name: str, format: str, shape: tuple[int, ...], size: int) -> TensorFacts:
    return TensorFacts(whole_node(name, format, shape, size), format)


def _joined(name: str, parts: Sequence[TensorFacts]) -> TensorFacts:
    if len(parts) == 1:
        return parts[0]
    children = [replace(part.node, label=f"part {index}") for index, part in enumerate(parts)]
    size = sum(child.bytes or 0 for child in children)
    weights = sum(math.prod(child.shape or ()) for child in children)
    formats = "+".join(dict.fromkeys(part.format for part in parts))
    return TensorFacts(Node(name, (weights,), "SPLIT", "", size, children=children), formats)


def _by_tensor(parts: Sequence[TensorFacts]) -> list[TensorFacts]:
    named = defaultdict(list)
    for part in parts:
        named[part.node.label].append(part)
    return [_joined(name, of_one_tensor) for name, of_one_tensor in named.items()]


def output_items(outputs: Sequence[ProgramOutput]) -> list[TensorFacts]:
    return _by_tensor([whole_item(output.tensor, output.format, output.shape, output.bytes) for output in outputs])


def _asked(format: str | None, bits: int | None) -> tuple[str, float | None]:
    if format:
        return format, format_bits(format)
    return f"{bits or 8} bits", min(max(bits or 8, 0), 32)


def plan_items(plan: Plan) -> list[TensorFacts]:
    def item(node: Node, entry: TensorPlan) -> TensorFacts:
        if entry.decision == "PRESERVE":
            return TensorFacts(node, entry.dtype or "preserved", DTYPE_BITS.get(entry.dtype or ""))
        if entry.decision != "QUANTIZE":
            return TensorFacts(node, entry.decision)
        format, bits = _asked(entry.format, entry.cost_params.bits if entry.cost_params else None)
        # The trellis comes in too many widths to list.
        return TensorFacts(node, "TCQ" if format not in FORMATS and format.startswith("TCQ") else format, bits)

    return list(map(item, plan_nodes(plan), plan.tensors.values()))


def ir_items(ir: Ir) -> tuple[list[TensorFacts], list[str]]:
    """Its tensors, and notes on them. Shapes come from its checkpoint, unless that would have to be downloaded."""
    emits = [op for op in ir.ops if isinstance(op, Emit)]
    with suppress(InputError):
        types = value_types(ir.ops, open_model(None, None if ir.source and ir.source.hub_revision else ir.source))
        values = [(op.tensor, types[op.outputs[0]]) for op in emits]
        return _by_tensor([whole_item(name, value.label, value.shape, value.bytes) for name, value in values]), []

    makers = {op.outputs[0]: op for op in ir.ops}
    items = {}
    for op in emits:
        maker = makers.get(op.inputs[0] if op.inputs else "")
        format, bits = "unquantized", None
        if isinstance(maker, Quantize):
            format, bits = _asked(maker.params.format or (maker.params.formats or (None,))[0], maker.params.bits)
        items[op.tensor] = TensorFacts(Node(op.tensor, None, "QUANTIZE" if bits else "", format), format, bits)
    return list(items.values()), ["Shapes and sizes need the checkpoint. `lower` fixes them: inspect its program."]
