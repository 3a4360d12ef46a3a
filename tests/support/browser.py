"""Headless Chromium, as the judge of the report."""

import html
import json
import os
import re
import shutil

from outside import call

_QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files"
)
# The report allows no script, so a page around it does the looking.
_LOOK = """
function look(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const chosen = page.getElementById("chosen"), line = page.querySelector("#losses");
  const point = chosen && new DOMPoint(chosen.cx.baseVal.value, chosen.cy.baseVal.value);
  if (line) line.style.strokeWidth = 16;
  return {
    title: page.title,
    tags: [...new Set(all("*").map(element => element.localName))],
    attributes: [...new Set(all("*").flatMap(element => element.getAttributeNames()))],
    fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    cut_short: all(".grid > span").filter(label => label.scrollWidth > label.clientWidth).length,
    height: box(page.body).height,
    cells: all(".cell").map(cell => ({
      tip: cell.title, x: box(cell).x, y: box(cell).y, width: box(cell).width,
      colour: frame.contentWindow.getComputedStyle(cell).backgroundColor,
    })),
    names: all("#tree tbody td:first-child").map(cell => cell.textContent),
    chosen_on_line: line && line.isPointInStroke(point),
  };
}
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(look));
"""


def look_at(folder, *pages):
    """What each (file name, window width) is like once it is laid out."""
    frames = "".join(f'<iframe src="{name}" width="{width}" height="800"></iframe>' for name, width in pages)
    (around := folder / "around.html").write_text(f"<!doctype html><script>{_LOOK}</script><body>{frames}")
    name = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), "chromium")
    flags = [*_QUIET.split(), f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    dumped = call(name, *flags, "--dump-dom", around.as_uri())
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dumped, re.DOTALL)[1]))
