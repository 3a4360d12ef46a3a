"""KL divergence against size, as an SVG image.

A plot without a checksum is known to be ours by drawing it again, so the same rows must always give the same bytes.
"""

import math

from .chart import Chart, Frame, round_steps
from .ledger import Row

NAME = "kl.svg"
_FRAME = Frame(width=720, height=400, left=70, right=640, top=40, bottom=345)
_OURS, _THEIRS = "#1f6fb2", "#c2571a"
_LEAST_KL = 1e-6


def plot(rows: tuple[Row, ...]) -> bytes | None:
    """On white, so that it can be read on a dark page. None where no KL is finite."""
    scored = [(row, max(row.score.kl, _LEAST_KL)) for row in rows if row.score and row.score.kl is not None]
    if not scored:
        return None
    unit, scale = ("GB", 1e9) if max(row.bytes for row, _ in scored) >= 1e9 else ("MB", 1e6)
    sizes = [row.bytes / scale for row, _ in scored]
    exponents = [math.log10(kl) for _, kl in scored]
    decades = range(math.floor(min(exponents)), math.floor(max(exponents)) + 2)
    chart = Chart(_FRAME, round_steps(min(sizes), max(sizes), most_steps=5), decades)
    points = [(row, chart.place(row.bytes / scale, math.log10(kl))) for row, kl in scored]

    chart.background("white")
    chart.grid(lambda size: [f"{size:g}"], lambda exponent: f"{10.0**exponent:g}")
    chart.text((_FRAME.left + _FRAME.right) / 2, _FRAME.height - 14, f"Size in {unit}")
    above = _FRAME.top - 16
    chart.text(_FRAME.left, above, "KL divergence from the source (lower is better)", "start")
    if not all(row.budget for row, _ in points):
        chart.text(_FRAME.right - 90, above, "● these files", "end", _OURS)
        chart.text(_FRAME.right, above, "■ compared", "end", _THEIRS)
    chart.line([place for row, place in points if row.budget], _OURS)
    for row, (x, y) in points:
        if row.budget:
            chart.dot(x, y, radius=4, fill=_OURS)
        else:
            chart.square(x, y, side=8, fill=_THEIRS)
        chart.text(x + 7, y - 6, row.label or row.budget or row.name, "start", _OURS if row.budget else _THEIRS)
    image = chart.svg(
        xmlns="http://www.w3.org/2000/svg",
        width=_FRAME.width,
        height=_FRAME.height,
        viewBox=_FRAME.view_box,
        font_family="sans-serif",
        font_size=12,
    )
    return image.encode()
