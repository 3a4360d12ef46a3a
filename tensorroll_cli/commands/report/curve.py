"""Loss against size, on a logarithmic axis of loss, with the chosen point."""

import math
from xml.etree.ElementTree import Element, fromstring

from ...publishing.chart import Chart, Frame, round_steps
from ...runtime.sizes import show_size
from .facts import Facts
from .markup import remark, unknown

_FRAME = Frame(width=1100, height=290, left=72, right=1070, top=14, bottom=252)
_DECADES = 2
"""Drawn either side of the chosen loss. Towards the source's own size the loss falls to nothing."""


def curve_section(facts: Facts) -> list[Element]:
    if not (facts.planned and facts.bytes):
        return [unknown(facts.no_losses)]
    if not facts.planned.curve:
        return [unknown("The plan holds no curve; run `plan` again.")]
    if not facts.loss:
        return [remark("The planner expects no loss at this size.")]
    chosen = (facts.bytes, math.log10(facts.loss))
    logged = [(size, math.log10(loss)) for size, loss in facts.planned.curve if loss]
    near = [point for point in logged if abs(point[1] - chosen[1]) <= _DECADES]
    points = near if len(near) > 1 else logged
    if len(points) < 2:
        held = f"{facts.loss_name} {facts.loss:.3g} at {show_size(facts.bytes)}"
        return [unknown(f"Only the chosen formats were measured: {held}. For a curve, give --size or --bits.")]
    said = "The line is the best mix at each size, from the same measurement. It is not an evaluation of the model."
    return [_chart(facts, points, chosen), remark(said)]


def _chart(facts: Facts, points: list[tuple[int, float]], chosen: tuple[int, float]) -> Element:
    """Each point is a size and the logarithm of its loss. The page's style sheet gives the colours."""
    sizes, exponents = zip(*points, chosen, strict=True)
    lowest = math.floor(min(exponents))
    highest = max(math.ceil(max(exponents)), lowest + 1)
    chart = Chart(_FRAME, round_steps(min(sizes), max(sizes), most_steps=8), range(lowest, highest + 1))

    def size_labels(size: float) -> list[str]:
        labels = [show_size(round(size)).replace(".00", "")]
        if facts.weights:
            labels.append(f"{8 * size / facts.weights:.1f} bits")
        return labels

    def loss_label(exponent: int) -> str:
        return f"{10.0**exponent:g}" if abs(exponent) < 5 else f"1e{exponent}"

    chart.grid(size_labels, loss_label)
    middle = (_FRAME.top + _FRAME.bottom) // 2
    chart.text(0, 0, facts.loss_name, transform=f"translate(12 {middle}) rotate(-90)")
    chart.line([chart.place(*point) for point in points], id="losses")
    for size, exponent in points:
        chart.dot(*chart.place(size, exponent), radius=2.5, tip=f"{show_size(size)}: {10**exponent:.3g}")

    x, y = chart.place(*chosen)
    label = f"chosen: {show_size(chosen[0])}, {facts.loss:.3g}"
    anchor, shift = ("start", 12) if x < 0.75 * _FRAME.width else ("end", -12)
    chart.dot(x, y, radius=7, id="chosen")
    chart.text(x + shift, max(y - 10, _FRAME.top), label, anchor, id="chosen-label")
    return fromstring(chart.svg(viewBox=_FRAME.view_box, role="img", aria_label=f"Loss against size; {label}"))
