"""The map: a row for each kind of tensor, a column for each layer, coloured by bits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from ...runtime.sizes import show_size
from ..summaries import counted
from .facts import Facts, TensorFacts, bytes_of, mean_bits
from .markup import LEGEND_BITS, colour, remark, swatch, tag, unknown

_STACKS, _KINDS, _COLUMNS, _LOOSE = 12, 64, 128, 24
"""The most that are drawn. Beyond them tensors are left out, and neighbouring layers share a column."""


def map_section(facts: Facts) -> list[Element]:
    if not facts.tensors:
        return [unknown(facts.no_tensors)]
    stacks: dict[str, list[TensorFacts]] = defaultdict(list)
    loose = []
    for item in facts.tensors:
        if item.place.layer is None:
            loose.append(item)
        else:
            stacks[item.place.stack].append(item)
    drawn = sorted(sorted(stacks, key=lambda name: -bytes_of(stacks[name]))[:_STACKS])
    grids = [_grid(facts, name, stacks[name]) for name in drawn]
    loose = sorted(loose, key=lambda item: -(item.node.bytes or 0))[:_LOOSE]
    chips = [
        tag("span", swatch(item.bits), item.node.label, " ", tag("b", _bits([item])), title=_tip(facts, [item]))
        for item in loose
    ]
    legend = [tag("span", swatch(bits), str(bits)) for bits in LEGEND_BITS]
    left_out = len(facts.tensors) - len(loose) - sum(count for _, count in grids)
    return [
        tag("p", "Bits a weight ", *legend, class_="legend"),
        tag("div", *(grid for grid, _ in grids), class_="stacks"),
        tag("p", *chips, class_="chips"),
        *([remark(f"{counted(left_out, 'more tensor')} did not fit here; `inspect` lists all.")] if left_out else []),
    ]


def _grid(facts: Facts, stack: str, items: Sequence[TensorFacts]) -> tuple[Element, int]:
    """The grid of one stack of layers, and the number of tensors in it."""
    layers = sorted({item.place.layer or 0 for item in items})
    together = -(-len(layers) // _COLUMNS)
    column_of = {layer: index // together for index, layer in enumerate(layers)}
    firsts = layers[::together]
    kinds = defaultdict[str, list[TensorFacts]](list)
    for item in items:
        kinds[item.place.kind].append(item)
    drawn = sorted(kinds, key=lambda kind: (-sum(item.weights for item in kinds[kind]), kind))[:_KINDS]

    labelled = -(-len(firsts) // 32)
    cells = [
        tag("b", stack),
        *(tag("small", "" if i % labelled else str(n)) for i, n in enumerate(firsts)),
        tag("small", "mean"),
    ]
    for kind in drawn:
        columns = defaultdict(list)
        for item in kinds[kind]:
            columns[column_of[item.place.layer or 0]].append(item)
        row = (_cell(facts, columns[index]) for index in range(len(firsts)))
        cells += [tag("span", kind, title=kind), *row, tag("small", _bits(kinds[kind]))]
    grid = tag("div", *cells, class_="grid", style=f"--layers:{len(firsts)}")
    return tag("div", grid, class_="scroll"), sum(len(kinds[kind]) for kind in drawn)


def _cell(facts: Facts, items: Sequence[TensorFacts]) -> Element:
    """Several tensors, such as a layer's experts, are bands as tall as their share."""
    if not items:
        return tag("i")
    counts = Counter(-1 if item.bits is None else round(4 * item.bits) / 4 for item in items)
    bands, reached = [], 0
    for bits, count in sorted(counts.items()):
        reached += count
        bands.append(f"{colour(None if bits < 0 else bits)} 0 {reached / len(items):.0%}")
    fill = f"linear-gradient({','.join(bands)})" if bands[1:] else colour(mean_bits(items))
    return tag("i", class_="cell", style=f"background:{fill}", title=_tip(facts, items))


def _bits(items: Sequence[TensorFacts]) -> str:
    bits = mean_bits(items)
    return "" if bits is None else f"{bits:.2f}"


def _tip(facts: Facts, items: Sequence[TensorFacts]) -> str:
    formats = Counter(item.format for item in items).most_common(6)
    bits = _bits(items)
    parts = [
        ", ".join(f"{count} {format}" if items[1:] else format for format, count in formats),
        bits and f"{bits} bits",
        bytes_of(items) and show_size(bytes_of(items)),
        facts.loss and f"{facts.loss_of(items) / facts.loss:.2%} of the loss",
    ]
    more = f" and {len(items) - 1} more" if items[1:] else ""
    return f"{items[0].node.label}{more}: {'; '.join(part for part in parts if part)}"
