"""Elements, and the colours of bit widths. Text goes in only as text, and ElementTree escapes it."""

import re
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from ..terminal import printable

Child = Element | str
# Warm is narrow and cool is wide. The ramp avoids green, so that it does not rest on telling that from red.
_RAMP = {
    2: (122, 16, 48),
    3: (200, 52, 48),
    4: (232, 104, 56),
    4.5: (245, 150, 76),
    5: (250, 192, 104),
    5.5: (250, 226, 150),
    6: (164, 212, 232),
    8: (74, 134, 192),
    16: (52, 66, 136),
    32: (176, 180, 196),
}
LEGEND_BITS = tuple(_RAMP)


def tag(kind: str, /, *children: Child, **attributes: object) -> Element:
    """`class_` stands for class, and `http_equiv` for http-equiv."""
    named = {key.rstrip("_").replace("_", "-"): printable(str(value)) for key, value in attributes.items()}
    element = Element(kind, named)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def colour(bits: float | None) -> str:
    if bits is None:
        return "var(--line)"
    channels = (np.interp(bits, LEGEND_BITS, channel) for channel in zip(*_RAMP.values(), strict=True))
    return "#" + "".join(f"{round(channel):02x}" for channel in channels)


def swatch(bits: float | None) -> Element:
    return tag("i", class_="swatch", style=f"background:{colour(bits)}")


def table(titles: Sequence[str], rows: Iterable[Sequence[Child]], align: str) -> Element:
    """`align` has a < or a > for each column."""

    def row(kind: str, cells: Sequence[Child]) -> Element:
        sides = ({"class_": "number"} if side == ">" else {} for side in align)
        return tag("tr", *(tag(kind, cell, **side) for cell, side in zip(cells, sides, strict=False)))

    return tag("table", tag("thead", row("th", titles)), tag("tbody", *(row("td", cells) for cells in rows)))


def _prose(text: str) -> list[Child]:
    """What stands between backticks is code."""
    return [tag("code", part) if index % 2 else part for index, part in enumerate(re.split(r"`([\w -]+)`", text))]


def remark(text: str) -> Element:
    return tag("p", *_prose(text), class_="quiet")


def note(text: str) -> Element:
    return tag("p", *_prose(text), class_="note")


def unknown(text: str) -> Element:
    """Stands for what the input cannot tell."""
    return tag("p", *_prose(text), class_="unknown")
