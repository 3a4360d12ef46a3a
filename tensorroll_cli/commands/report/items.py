"""The tensors of each kind of document, with as much as it says of their formats and sizes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...api.inputs import open_model
from ...formats import FORMATS, format_bits
from ...formats.forms import family_names
from ...ir.ops import Emit, Ir, Quantize
from ...ir.program import Output
from ...ir.verifier import value_types
from ...planning.document import Plan, TensorPlan
from ...runtime.errors import InputError
from ...sources.tensor import DTYPE_BITS
from ...targets.artifact import Artifact, Restorable
from ..trees import Node, container_nodes, plan_nodes
from .facts import Item


def whole_item(name: str, format: str, shape: tuple[int, ...], size: int) -> Item:
    return Item(Node(name, shape, "" if format in DTYPE_BITS else "QUANTIZE", format, size), format)


def _joined(name: str, parts: Sequence[Item]) -> Item:
    if len(parts) == 1:
        return parts[0]
    children = [replace(one.node, label=f"part {index}") for index, one in enumerate(parts)]
    size, weights = sum(one.bytes or 0 for one in children), sum(math.prod(one.shape or ()) for one in children)
    formats = "+".join(dict.fromkeys(one.format for one in parts))
    return Item(Node(name, (weights,), "SPLIT", "", size, children=children), formats)


def _by_tensor(parts: Sequence[Item]) -> list[Item]:
    named = defaultdict(list)
    for part in parts:
        named[part.node.label].append(part)
    return [_joined(name, own) for name, own in named.items()]


def output_items(outputs: Sequence[Output]) -> list[Item]:
    return _by_tensor([whole_item(one.tensor, one.format, one.shape, one.bytes) for one in outputs])


def artifact_items(artifact: Artifact) -> list[Item]:
    if not artifact.target.holds_trees:
        return [whole_item(one.name, one.format, one.shape, one.bytes) for one in artifact.stored_tensors()]

    def item(node: Node, tensor: Restorable) -> Item:
        names = (family_names(p.form) if p.form and p.form.form != "raw" else tensor.dtype for p in tensor.parts)
        return Item(node, "MERGED" if node.decision == "MERGED" else "+".join(sorted(set("+".join(names).split("+")))))

    return list(map(item, container_nodes(artifact), artifact.restorables()))


def _asked(format: str | None, bits: int | None) -> tuple[str, float | None]:
    if format:
        return format, format_bits(format)
    return f"{bits or 8} bits", min(max(bits or 8, 0), 32)


def plan_items(plan: Plan) -> list[Item]:
    def item(node: Node, entry: TensorPlan) -> Item:
        if entry.decision == "PRESERVE":
            return Item(node, entry.dtype or "preserved", DTYPE_BITS.get(entry.dtype or ""))
        if entry.decision != "QUANTIZE":
            return Item(node, entry.decision)
        format, bits = _asked(entry.format, entry.cost_params.bits if entry.cost_params else None)
        # The trellis comes in too many widths to list.
        return Item(node, "TCQ" if format not in FORMATS and format.startswith("TCQ") else format, bits)

    return list(map(item, plan_nodes(plan), plan.tensors.values()))


def ir_items(ir: Ir) -> tuple[list[Item], list[str]]:
    """With notes. An IR names no shapes; they come from its checkpoint, unless that would have to be downloaded."""
    emits = [op for op in ir.ops if isinstance(op, Emit)]
    with suppress(InputError):
        types = value_types(ir.ops, open_model(None, None if ir.source and ir.source.hub_revision else ir.source))
        values = [(op.tensor, types[op.outputs[0]]) for op in emits]
        return _by_tensor([whole_item(name, one.label, one.shape, one.bytes) for name, one in values]), []

    makers, items = {op.outputs[0]: op for op in ir.ops}, {}
    for op in emits:
        maker, (format, bits) = makers.get(next(iter(op.inputs), "")), ("unquantized", None)
        if isinstance(maker, Quantize):
            format, bits = _asked(maker.params.format or (maker.params.formats or (None,))[0], maker.params.bits)
        items[op.tensor] = Item(Node(op.tensor, None, "QUANTIZE" if bits else "", format), format, bits)
    return list(items.values()), ["Shapes and sizes need the checkpoint. `lower` fixes them: inspect its program."]
