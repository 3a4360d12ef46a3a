"""KL divergence against size, as an SVG image."""

import math
from html import escape

from .ledger import Row

NAME = "kl.svg"
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 400, 70, 640, 40, 345
_OURS, _THEIRS, _GRID = "#1f6fb2", "#c2571a", "#dddddd"
_LEAST_KL = 1e-6


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333333") -> str:
    shown = escape("".join(filter(str.isprintable, words)))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{shown}</text>'


def _line(points: list[tuple[float, float]], colour: str) -> str:
    listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{listed}" fill="none" stroke="{colour}"/>'


def _round_steps(low: float, high: float) -> list[float]:
    """From at or below `low` to above `high`."""
    power = 10.0 ** math.floor(math.log10(rough := max(high - low, high / 20) / 5))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= rough)
    return [step * count for count in range(math.floor(low / step), math.floor(high / step) + 2)]


def plot(rows: tuple[Row, ...]) -> bytes | None:
    """On white, so that it can be read on a dark page. None where no KL is finite."""
    points = [(row, max(row.score.kl, _LEAST_KL)) for row in rows if row.score and row.score.kl is not None]
    if not points:
        return None
    unit, scale = ("GB", 1e9) if max(row.bytes for row, _ in points) >= 1e9 else ("MB", 1e6)
    sizes = _round_steps(min(row.bytes for row, _ in points) / scale, max(row.bytes for row, _ in points) / scale)
    exponents = [math.floor(math.log10(kl)) for _, kl in points]
    least, most = min(exponents), max(exponents) + 1

    def across(size: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (size - sizes[0]) / (sizes[-1] - sizes[0])

    def up(kl: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (math.log10(kl) - least) / (most - least)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for size in sizes:
        parts += [_line([(x := across(size), _TOP), (x, _BOTTOM)], _GRID), _text(x, _BOTTOM + 18, f"{size:g}")]
    for kl in (10.0**power for power in range(least, most + 1)):
        parts += [_line([(_LEFT, y := up(kl)), (_RIGHT, y)], _GRID), _text(_LEFT - 8, y + 4, f"{kl:g}", "end")]
    parts += [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, f"Size in {unit}")]
    parts += [_text(_LEFT, _TOP - 16, "KL divergence from the source (lower is better)", "start")]
    if not all(row.budget for row, _ in points):
        parts += [_text(_RIGHT - 90, _TOP - 16, "● these files", "end", _OURS)]
        parts += [_text(_RIGHT, _TOP - 16, "■ compared", "end", _THEIRS)]
    parts += [_line([(across(row.bytes / scale), up(kl)) for row, kl in points if row.budget], _OURS)]
    for row, kl in points:
        x, y = across(row.bytes / scale), up(kl)
        square = f'<rect x="{x - 4:.1f}" y="{y - 4:.1f}" width="8" height="8" fill="{_THEIRS}"/>'
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{_OURS}"/>' if row.budget else square]
        parts += [_text(x + 7, y - 6, row.label or row.budget or row.name, "start", _OURS if row.budget else _THEIRS)]
    sized = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {sized} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"]).encode()
