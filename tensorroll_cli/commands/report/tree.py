"""Every tensor and its leaves, by layer. A layer is folded, so a browser lays out only those that are opened."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from ...runtime.sizes import show_size
from ..summaries import counted
from ..trees import show_shape, totals, walk
from .facts import Facts, TensorFacts, bytes_of, mean_bits
from .markup import Child, remark, swatch, table, tag, unknown

_UNFOLDED = 12


def tree_section(facts: Facts) -> list[Element]:
    if not facts.tensors:
        return [unknown(facts.no_tensors)]
    layers = defaultdict(list)
    for item in facts.tensors:
        layers[item.place.stack, -1 if item.place.layer is None else item.place.layer].append(item)
    nodes = [item.node for item in facts.tensors]
    split = sum(bool(node.children) for node in nodes)
    decisions = [
        f"{total['leaves']:,} {name or 'unquantized'} ({show_size(total['bytes'])})"
        for name, total in totals(nodes).items()
    ]
    shape = f"Split: {split:,} of {counted(len(nodes), 'tensor')}" if split else "Each tensor is one leaf"
    folded: list[Element] = []
    for (stack, layer), items in sorted(layers.items()):
        name = "outside the layers" if layer < 0 else f"{stack}.{layer}".lstrip(".")
        size = [show_size(bytes_of(items))] if bytes_of(items) else []
        summary = tag(
            "summary", swatch(mean_bits(items)), name, tag("small", ", ".join([counted(len(items), "tensor"), *size]))
        )
        titles = ("tensor", "shape", "decision", "size", "bits", "loss", "how")
        rows = tag("div", table(titles, _rows(facts, items), "<><>>><"), class_="scroll")
        folded.append(tag("details", summary, rows, **({} if folded or len(items) > _UNFOLDED else {"open": ""})))
    return [
        remark(shape + (f". Leaves: {', '.join(decisions)}." if decisions else ".")),
        tag("div", *folded, class_="layers"),
    ]


def _rows(facts: Facts, items: Sequence[TensorFacts]) -> Iterator[list[Child]]:
    for item in items:
        for lead, node in walk(item.node):
            weights = math.prod(node.shape or ())
            loss = 0 if lead else facts.loss_of([item])
            yield [
                lead.replace("`-", "\u2514\u2500").replace("|-", "\u251c\u2500").replace("|", "\u2502") + node.label,
                show_shape(node.shape),
                node.decision,
                "" if node.bytes is None else show_size(node.bytes),
                f"{8 * node.bytes / weights:.2f}" if node.bytes and weights and node.shape is not None else "",
                f"{loss:.2e}" if loss else "",
                "; ".join(filter(None, (node.how, node.why))),
            ]
