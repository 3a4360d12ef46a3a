"""Draws loss against size as SVG, for a release's plot and for `inspect --html`. The loss's axis is logarithmic."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

Point = tuple[float, float]
_INK, _GRID = "#333333", "#dddddd"
_LINE_HEIGHT = 15


class Frame(NamedTuple):
    """In pixels: the image's size, and the edges of the grid within it."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int

    @property
    def view_box(self) -> str:
        return f"0 0 {self.width} {self.height}"


def round_steps(low: float, high: float, most_steps: int) -> list[float]:
    """Round numbers from at or below `low` to above `high`, which are at most `most_steps` steps apart."""
    least_step = max(high - low, high / 20) / most_steps
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step)
    return [step * count for count in range(math.floor(low / step), math.floor(high / step) + 2)]


def _escaped(text: str) -> str:
    return escape("".join(filter(str.isprintable, text)))


def _element(kind: str, content: str | None = None, **attributes: object) -> str:
    """`text_anchor` stands for text-anchor."""
    listed = "".join(f' {key.replace("_", "-")}="{_escaped(str(value))}"' for key, value in attributes.items())
    return f"<{kind}{listed}/>" if content is None else f"<{kind}{listed}>{content}</{kind}>"


class Chart:
    """Marks are placed in pixels, and each lies over those before it."""

    def __init__(self, frame: Frame, sizes: Sequence[float], exponents: range) -> None:
        """The grid has a line at each of these sizes, and at 10 to each of these exponents."""
        self._frame, self._sizes, self._exponents = frame, sizes, exponents
        self._marks: list[str] = []

    def place(self, size: float, exponent: float) -> Point:
        """The pixel for that size, and a loss of 10 to that exponent."""
        frame, sizes, exponents = self._frame, self._sizes, self._exponents
        x = frame.left + (frame.right - frame.left) * (size - sizes[0]) / (sizes[-1] - sizes[0])
        y = frame.bottom - (frame.bottom - frame.top) * (exponent - exponents[0]) / (exponents[-1] - exponents[0])
        return x, y

    def background(self, colour: str) -> None:
        self._marks.append(_element("rect", width=self._frame.width, height=self._frame.height, fill=colour))

    def grid(self, size_labels: Callable[[float], Sequence[str]], loss_label: Callable[[int], str]) -> None:
        """A size's labels stand one below another."""
        frame = self._frame
        for size in self._sizes:
            x, _ = self.place(size, self._exponents[0])
            self.line([(x, frame.top), (x, frame.bottom)], _GRID)
            for row, label in enumerate(size_labels(size)):
                self.text(x, frame.bottom + 18 + row * _LINE_HEIGHT, label)
        for exponent in self._exponents:
            _, y = self.place(self._sizes[0], exponent)
            self.line([(frame.left, y), (frame.right, y)], _GRID)
            self.text(frame.left - 8, y + 4, loss_label(exponent), "end")

    def text(self, x: float, y: float, words: str, anchor: str = "middle", colour: str = _INK, **more: object) -> None:
        self._marks.append(
            _element("text", _escaped(words), x=f"{x:.1f}", y=f"{y:.1f}", text_anchor=anchor, fill=colour, **more)
        )

    def line(self, points: Sequence[Point], colour: str = _INK, **more: object) -> None:
        listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        self._marks.append(_element("polyline", None, points=listed, fill="none", stroke=colour, **more))

    def dot(self, x: float, y: float, radius: float, tip: str | None = None, **more: object) -> None:
        title = _element("title", _escaped(tip)) if tip else None
        self._marks.append(_element("circle", title, cx=f"{x:.1f}", cy=f"{y:.1f}", r=radius, **more))

    def square(self, x: float, y: float, side: int, fill: str) -> None:
        left, top = x - side / 2, y - side / 2
        self._marks.append(_element("rect", x=f"{left:.1f}", y=f"{top:.1f}", width=side, height=side, fill=fill))

    def svg(self, **attributes: object) -> str:
        return _element("svg", "\n".join(["", *self._marks, ""]), **attributes) + "\n"
