"""`inspect --html`: one page that needs no network, no other file and no script."""

from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from ...runtime.claims import MARKUP_SEAL, Claim, check_file_output
from ...runtime.errors import InputError
from ...runtime.files import write_whole
from ...runtime.sizes import show_size
from ..subjects import Subject
from .curve import curve_section
from .facts import Facts
from .gathering import gather, inputs_of
from .layers import map_section
from .markup import note, tag
from .runs import run_section
from .shares import share_section
from .tree import tree_section

_SECTIONS = (
    ("map", "Layers by tensors", map_section),
    ("shares", "Where the bytes and the loss went", share_section),
    ("curve", "Loss against size", curve_section),
    ("tree", "The roll tree", tree_section),
    ("run", "What ran where", run_section),
)


def write_report(output: Path, path: Path, subject: Subject, force: bool) -> str:
    """Gives a line that says what was written."""
    if output.suffix.lower() in (".gguf", ".safetensors", ".json", ".stats"):
        raise InputError(f"{output}: --html writes a page, not a model or a document; end the name in .html")
    check_file_output(output, inputs_of(path, subject))
    Claim(MARKUP_SEAL.is_intact, force).check([output])
    facts = gather(path, subject)
    data = MARKUP_SEAL.closed(page(facts).encode())
    write_whole(output, data)
    return f"{output}: {show_size(len(data))}, a report on {path} ({facts.kind})"


def page(facts: Facts) -> str:
    style = tag("style")
    style.text = Path(__file__).with_name("style.css").read_text()
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{facts.title} - Tensor Roll"),
        style,
    )
    shown = [(name, title, fill) for name, title, fill in _SECTIONS if facts.trees or fill is not tree_section]
    sections = [tag("section", tag("h2", title), *fill(facts), id=name) for name, title, fill in shown]
    document = tag("html", head, tag("body", _header(facts), tag("main", *sections)), lang="en")
    return f"<!doctype html>\n{tostring(document, encoding='unicode', method='html')}\n"


def _header(facts: Facts) -> Element:
    figures = {
        "size": facts.bytes is not None and show_size(facts.bytes),
        "bits a weight": facts.bytes and facts.weights and f"{8 * facts.bytes / facts.weights:.2f}",
        "weights": facts.weights and f"{facts.weights:,}",
        "tensors": facts.tensors and f"{len(facts.tensors):,}",
        "budget": facts.planned and facts.planned.budget,
        "KL divergence, roughly": facts.planned and facts.planned.estimates_kl and f"{facts.loss:.3g}",
    }
    return tag(
        "header",
        tag("h1", facts.title),
        tag("p", facts.kind + (f" of {facts.source}" if facts.source else ""), class_="quiet"),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", text)) for name, text in figures.items() if text)),
        *map(note, facts.notes),
    )
