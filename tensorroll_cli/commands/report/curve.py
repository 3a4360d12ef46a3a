"""Loss against size, on a logarithmic axis of loss, with the chosen point."""

import math
from xml.etree.ElementTree import Element

from ...runtime.sizes import show_size
from .facts import Facts
from .markup import remark, tag, unknown

_WIDTH, _HEIGHT = 1100, 290
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 1070, 14, 252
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
    if len(points := near if near[1:] else logged) < 2:
        held = f"{facts.loss_name} {facts.loss:.3g} at {show_size(facts.bytes)}"
        return [unknown(f"Only the chosen formats were measured: {held}. For a curve, give --size or --bits.")]
    said = "The line is the best mix at each size, from the same measurement. It is not an evaluation of the model."
    return [_chart(facts, points, chosen), remark(said)]


def _ticks(least: int, most: int) -> range:
    unit = 10 ** max(len(str((most - least) // 6)) - 1, 0)
    step = next(unit * factor for factor in (1, 2, 5, 10) if 8 * unit * factor >= most - least)
    return range(least // step * step, most + step, step)


def _chart(facts: Facts, points: list[tuple[int, float]], chosen: tuple[int, float]) -> Element:
    sizes, losses = [size for size, _ in (*points, chosen)], [loss for _, loss in (*points, chosen)]
    ticks, low = _ticks(min(sizes), max(sizes) + 1), math.floor(min(losses))
    high = max(math.ceil(max(losses)), low + 1)

    def x(size: int) -> float:
        share = (size - ticks[0]) / (ticks[-1] - ticks[0])
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)

    def y(exponent: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (exponent - low) / (high - low), 1)

    marks = [tag("text", facts.loss_name, transform=f"translate(12 {(_TOP + _BOTTOM) // 2}) rotate(-90)")]
    for exponent in range(low, high + 1):
        label = f"{10.0**exponent:g}" if abs(exponent) < 5 else f"1e{exponent}"
        marks.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(exponent), y2=y(exponent)))
        marks.append(tag("text", label, x=_LEFT - 8, y=y(exponent) + 4, class_="end"))
    for size in ticks:
        marks.append(tag("line", x1=x(size), x2=x(size), y1=_TOP, y2=_BOTTOM))
        marks.append(tag("text", show_size(size).replace(".00", ""), x=x(size), y=_BOTTOM + 18))
        if facts.weights:
            marks.append(tag("text", f"{8 * size / facts.weights:.1f} bits", x=x(size), y=_BOTTOM + 33))
    marks.append(tag("polyline", points=" ".join(f"{x(size)},{y(loss)}" for size, loss in points)))
    for size, loss in points:
        marks.append(tag("circle", tag("title", f"{show_size(size)}: {10**loss:.3g}"), cx=x(size), cy=y(loss), r=2.5))

    at_x, at_y, label = x(chosen[0]), y(chosen[1]), f"chosen: {show_size(chosen[0])}, {facts.loss:.3g}"
    side, shift = ("start", 12) if at_x < 0.75 * _WIDTH else ("end", -12)
    marks.append(tag("circle", cx=at_x, cy=at_y, r=7, id="chosen"))
    marks.append(tag("text", label, x=at_x + shift, y=max(at_y - 10, _TOP), class_=f"label {side}"))
    return tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"Loss against size; {label}")
