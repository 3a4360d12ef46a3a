"""Roll trees as lines, with what each decision took and saved."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..formats.forms import Leaf, Raw, Split, StorageForm, decision_of
from ..planning.document import Plan, TensorPlan
from ..runtime.sizes import rounded, show_size
from ..sources.tensor import DTYPE_BITS
from ..sources.windows import Slices, halves, shape_of
from ..targets.artifact import Artifact, Restorable
from .terminal import table


@dataclass(frozen=True)
class Node:
    label: str
    shape: tuple[int, ...] | None
    decision: str
    how: str
    bytes: int | None = None
    source_bytes: int = 0
    why: str = ""
    children: Sequence["Node"] = ()


def whole_node(name: str, format: str, shape: tuple[int, ...], size: int) -> Node:
    """For a tensor that is stored in one format."""
    return Node(name, shape, "" if format in DTYPE_BITS else "QUANTIZE", format, size)


def show_shape(shape: tuple[int, ...] | None) -> str:
    return "" if shape is None else "x".join(map(str, shape)) or "scalar"


def _label(slices: Slices | None) -> str:
    return f"[{', '.join(':' if pair is None else f'{pair[0]}:{pair[1]}' for pair in slices or ())}]"


def _source_bytes(shape: tuple[int, ...] | None, dtype: str | None) -> int:
    return math.prod((0,) if shape is None else shape) * DTYPE_BITS.get(dtype or "", 0) // 8


def _recipe(entry: TensorPlan) -> str:
    params = entry.cost_params.as_json() if entry.cost_params else {}
    steps = [
        f"({_recipe(entry.first)}) +" if entry.first else None,
        *(f"{key} {params[key]}" for key in ("rank", "keep", "depth", "bits", "shots") if key in params),
        entry.balance and f"balanced {entry.balance}",
        entry.rotation
        and f"{entry.rotation} {params.get('size') or 1 << params.get('n_qubits', 0)}".removesuffix(" 1"),
        entry.format,
        *(f"{group.rows} rows {group.format}" for group in entry.groups or ()),
    ]
    return ", ".join(filter(None, steps)).replace("+,", "+")


def plan_nodes(plan: Plan) -> list[Node]:
    def node(label: str, entry: TensorPlan, top: TensorPlan, slices: Slices | None) -> Node:
        known = top.shape is not None and not top.edited
        shape = shape_of(slices, top.shape or ()) if known else None
        children = []
        if entry.decision == "SPLIT" and entry.halves:
            places = halves(slices, top.shape or (), entry.axis or 0) if known else (None, None)
            children = [
                node(_label(at) if at else "half", half, top, at) for half, at in zip(entry.halves, places, strict=True)
            ]
        how = f"axis {entry.axis or 0}" if children else entry.twin or _recipe(entry)
        why = "edited since it was planned" if entry is top and top.edited else entry.why or ""
        took = entry.bytes if known else None
        return Node(label, shape, entry.decision, how, took, _source_bytes(shape, top.dtype), why, children)

    return [node(name, entry, entry, None) for name, entry in plan.tensors.items()]


def _spelt(form: StorageForm) -> str:
    if isinstance(form, Leaf | Raw):
        return form.format if isinstance(form, Leaf) else form.dtype
    return f"{form.form}({', '.join(map(_spelt, form.parts))})"


def _form_node(label: str, form: StorageForm, slices: Slices | None, whole: Restorable, size: int) -> Node:
    """A ROLL op keeps its halves within one part."""
    shape = shape_of(slices, whole.shape)
    source_bytes = _source_bytes(shape, whole.dtype)
    if not isinstance(form, Split):
        return Node(label, shape, decision_of(form, whole.dtype), _spelt(form), size, source_bytes)
    children = [
        _form_node(_label(at), half, at, whole, rounded(half.bytes_of(inner), 4))
        for (half, inner), at in zip(form.inside(shape), halves(slices, whole.shape, form.axis), strict=True)
    ]
    return Node(label, shape, "SPLIT", f"axis {form.axis}", size, source_bytes, "", children)


def container_nodes(artifact: Artifact) -> list[Node]:
    """Bytes that several parts share count for the part whose tensor they are named after. The others are MERGED."""
    nodes = []
    counted: set[str] = set()
    for tensor in artifact.restorables():
        name = tensor.name
        parts = []
        for part in tensor.parts:
            key = part.data.name
            label = _label(part.slices) if part.slices else name
            holds_bytes = key not in counted and name in (key, key.rstrip("#").rpartition("#")[0])
            if holds_bytes:
                counted.add(key)
            if holds_bytes and part.form:
                parts.append(_form_node(label, part.form, part.slices, tensor, part.data.bytes))
            else:
                shape = shape_of(part.slices, tensor.shape)
                parts.append(Node(label, shape, "MERGED", key, 0, _source_bytes(shape, tensor.dtype)))
        took = sum(part.bytes or 0 for part in parts)
        source = sum(part.source_bytes for part in parts)
        nodes.append(Node(name, tensor.shape, "SPLIT", "", took, source, "", parts) if len(parts) > 1 else parts[0])
    return nodes


def walk(node: Node, lead: str = "", below: str = "") -> Iterator[tuple[str, Node]]:
    yield lead, node
    for child in node.children:
        last = child is node.children[-1]
        yield from walk(child, below + ("`- " if last else "|- "), below + ("   " if last else "|  "))


def totals(nodes: Sequence[Node]) -> dict[str, dict[str, int]]:
    by_decision: dict[str, Counter[str]] = {}
    for leaf in (node for root in nodes for _, node in walk(root) if not node.children and node.bytes is not None):
        size = leaf.bytes or 0
        facts = {"leaves": 1, "weights": math.prod(leaf.shape or ()), "bytes": size, "saved": leaf.source_bytes - size}
        by_decision.setdefault(leaf.decision, Counter()).update(facts)
    return {
        decision: dict(facts) for decision, facts in sorted(by_decision.items(), key=lambda item: -item[1]["bytes"])
    }


def _signed(size: int) -> str:
    return f"-{show_size(-size)}" if size < 0 else show_size(size)


def tree_lines(nodes: Sequence[Node]) -> list[str]:
    rows = [("tensor", "shape", "decision", "took", "saved", "how")]
    for root in nodes:
        for lead, node in walk(root):
            sizes = ("", "") if node.bytes is None else (show_size(node.bytes), _signed(node.source_bytes - node.bytes))
            how = "; ".join(filter(None, (node.how, node.why)))
            rows.append((lead + node.label, show_shape(node.shape), node.decision, *sizes, how))
    return table(rows, "<><>><")


def total_lines(nodes: Sequence[Node]) -> list[str]:
    rows = [
        (
            f"  {name}",
            f"{total['leaves']} {'leaf  ' if total['leaves'] == 1 else 'leaves'}",
            f"took {show_size(total['bytes'])}",
            f"saved {_signed(total['saved'])}",
        )
        for name, total in totals(nodes).items()
    ]
    return table(rows, "<><<") if rows else []
