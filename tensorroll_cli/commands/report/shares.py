"""Bytes and loss side by side, by kind of tensor and by format."""

from collections import defaultdict
from collections.abc import Callable
from xml.etree.ElementTree import Element

from ...runtime.sizes import show_size
from .facts import Facts, TensorFacts, bytes_of, mean_bits
from .markup import Child, remark, swatch, table, tag, unknown

_ROWS = 12


def share_section(facts: Facts) -> list[Element]:
    if not bytes_of(facts.tensors):
        sizeless = "It gives no sizes: inspect the program that `lower` makes of it."
        return _from_record(facts) or [unknown(sizeless if facts.tensors else facts.no_tensors)]
    tables = _table(facts, "tensors", lambda item: item.place.kind), _table(facts, "format", lambda item: item.format)
    rest = (facts.bytes or 0) - bytes_of(facts.tensors)
    headers = f"Headers and padding take another {show_size(rest)}. " if rest > 0 else ""
    losses = f"Loss is the planner's {facts.loss_name}, from samples; `eval` measures the model." if facts.loss else ""
    return [
        tag("div", *(tag("div", columns, class_="scroll") for columns in tables), class_="pair"),
        remark(headers + losses),
        *([] if facts.planned else [unknown(facts.no_losses)]),
    ]


def _bar(share: float, kind: str, longest: float = 1) -> Element:
    filled = tag("i", class_=kind, style=f"width:{share / longest:.1%}")
    return tag("span", filled, tag("small", f"{share:.1%}"), class_="bar")


def _table(facts: Facts, title: str, key: Callable[[TensorFacts], str]) -> Element:
    groups = defaultdict(list)
    total = bytes_of(facts.tensors)
    for item in facts.tensors:
        groups[key(item)].append(item)

    def importance(items: list[TensorFacts]) -> float:
        return max(bytes_of(items) / total, facts.loss_of(items) / (facts.loss or 1))

    names = sorted(groups, key=lambda name: -importance(groups[name]))
    listed = [(name, groups[name]) for name in names[: _ROWS if len(names) <= _ROWS else _ROWS - 1]]
    if rest := names[len(listed) :]:
        listed.append((f"{len(rest):,} others", [item for name in rest for item in groups[name]]))
    longest = max(importance(items) for _, items in listed)
    rows: list[list[Child]] = [
        [
            tag("span", swatch(mean_bits(items)), name, title=name),
            f"{len(items):,}",
            show_size(bytes_of(items)),
            _bar(bytes_of(items) / total, "bytes", longest),
            *([_bar(facts.loss_of(items) / facts.loss, "loss", longest)] if facts.loss else []),
        ]
        for name, items in listed
    ]
    titles = [title, "count", "size", "bytes"]
    if facts.loss:
        titles.append("loss")
    return table(titles, rows, "<>><<")


def _from_record(facts: Facts) -> list[Element]:
    """A record without its artifact has totals by format, and each tensor's loss."""
    if not (facts.record and facts.record.formats and facts.bytes):
        return []
    sizes: list[list[Child]] = [
        [name, f"{share.tensors:,}", show_size(share.bytes), _bar(share.bytes / facts.bytes, "bytes")]
        for name, share in facts.record.formats.items()
    ]
    losing = unknown(facts.no_losses)
    if facts.planned and facts.loss:
        worst = sorted(facts.planned.losses.items(), key=lambda pair: -pair[1])[:_ROWS]
        losing = table(["tensor", "loss"], [[name, _bar(loss / facts.loss, "loss")] for name, loss in worst], "<<")
    return [tag("div", table(["format", "count", "size", "bytes"], sizes, "<>><"), losing, class_="pair")]
