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
        shape, children = shape_of(slices, top.shape or ()) if known else None, []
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
    """Of parts that share bytes, the one whose name those bear holds them."""
    nodes, seen = [], set()
    for tensor in artifact.restorables():
        name, parts = tensor.name, []
        for part in tensor.parts:
            shape, key = shape_of(part.slices, tensor.shape), part.data.name
            own = key not in seen and name in (key, key.rstrip("#").rpartition("#")[0])
            seen |= {key} if own else set()
            label = _label(part.slices) if part.slices else name
            parts.append(
                _form_node(label, part.form, part.slices, tensor, part.data.bytes)
                if own and part.form
                else Node(label, shape, "MERGED", key, 0, _source_bytes(shape, tensor.dtype))
            )
        took, source = sum(part.bytes or 0 for part in parts), sum(part.source_bytes for part in parts)
        nodes.append(Node(name, tensor.shape, "SPLIT", "", took, source, "", parts) if len(parts) > 1 else parts[0])
    return nodes


def walk(node: Node, lead: str = "", below: str = "") -> Iterator[tuple[str, Node]]:
    yield lead, node
    for child in node.children:
        last = child is node.children[-1]
        yield from walk(child, below + ("`- " if last else "|- "), below + ("   " if last else "|  "))


def totals(nodes: Sequence[Node]) -> dict[str, dict[str, int]]:
    found: dict[str, Counter[str]] = {}
    for leaf in (one for node in nodes for _, one in walk(node) if not one.children and one.bytes is not None):
        size = leaf.bytes or 0
        facts = {"leaves": 1, "weights": math.prod(leaf.shape or ()), "bytes": size, "saved": leaf.source_bytes - size}
        found.setdefault(leaf.decision, Counter()).update(facts)
    return {decision: dict(facts) for decision, facts in sorted(found.items(), key=lambda item: -item[1]["bytes"])}


def _signed(size: int) -> str:
    return "-" * (size < 0) + show_size(abs(size))


def tree_lines(nodes: Sequence[Node]) -> list[str]:
    rows = [("tensor", "shape", "decision", "took", "saved", "how")]
    for lead, one in (found for node in nodes for found in walk(node)):
        sizes = ("", "") if one.bytes is None else (show_size(one.bytes), _signed(one.source_bytes - one.bytes))
        how = "; ".join(filter(None, (one.how, one.why)))
        rows.append((lead + one.label, show_shape(one.shape), one.decision, *sizes, how))
    return table(rows, "<><>><")


def total_lines(nodes: Sequence[Node]) -> list[str]:
    rows = [
        (
            f"  {name}",
            f"{one['leaves']} {'leaf  ' if one['leaves'] == 1 else 'leaves'}",
            f"took {show_size(one['bytes'])}",
            f"saved {_signed(one['saved'])}",
        )
        for name, one in totals(nodes).items()
    ]
    return table(rows, "<><<") if rows else []
