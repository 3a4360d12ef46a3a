"""A release's README.md, as the Hub reads it."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

import yaml

from ..runtime.claims import Seal
from ..runtime.sizes import show_size
from ..runtime.text import without_surrogates
from ..sources.card import Card
from ..sources.location import Source
from ..targets.target import Publishing
from . import plot
from .ledger import Release, Row

NAME = "README.md"
SEAL = Seal(b"<!-- Once this card has been edited, tensorroll leaves it alone. %s -->\n")
_LABELS = (
    "A label gives a file's size. The mix of formats inside is tensorroll's own, chosen for this model by "
    "measurement, so a file differs from another tool's with the same label."
)
_PADDED = (
    "In {}, the feed-forward layers are padded with zeros, which allows better formats and changes no result. "
    "LoRA adapters that were made for the source do not fit them."
)


def _text(words: str) -> str:
    """Text that is not ours. Entities hold where a backslash does not, as in the Hub's formulas and bare links."""
    shown = "".join(char if char.isprintable() else " " for char in words)
    return re.sub(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", lambda match: f"&#{ord(match[0])};", shown)


def _code(language: str, lines: Sequence[str]) -> str:
    body = "\n".join("".join(filter(str.isprintable, line)) for line in lines)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
    return f"{fence}{language}\n{body}\n{fence}"


def _named(source: Source) -> str:
    return f"[{_text(source.name)}](https://huggingface.co/{source.hub_id})" if source.hub_id else _text(source.name)


def _front_matter(source: Source, publishing: Publishing) -> str:
    """A local model has no place in the Hub's tree, but the base that its own card names has."""
    card = source.card or Card()
    released = source.adapter or source
    hub_id = released.hub_id or source.hub_id
    bases = [hub_id] if hub_id else list(card.base_models or ())
    if released.hub_id:
        relation = "quantized"
    elif len(bases) > 1:
        relation = "merge"
    else:
        relation = "finetune"
    keys = {
        "base_model": bases[0] if len(bases) == 1 else bases,
        "base_model_relation": bases and relation,
        "license": source.licenses if source.licenses[1:] else "".join(source.licenses),
        "license_name": card.license_name,
        "license_link": card.license_link,
        "language": source.languages,
        "pipeline_tag": card.task,
        "tags": list(publishing.tags),
    }
    stated = {key: value for key, value in keys.items() if value}
    return f"---\n{yaml.safe_dump(stated, sort_keys=False, width=1 << 20)}---"


def _file_cell(row: Row) -> str:
    name = _text(row.name)
    if not row.budget:
        return f"*{name}* (not here)"
    link = f"[{name}](./{row.name})"
    return f"{link} and {len(row.files) - 1} more parts" if row.label and len(row.files) > 1 else link


def _kl_cell(row: Row) -> str:
    return "not finite" if not row.score or row.score.kl is None else f"{max(row.score.kl, 0):.4f}"


def _table(rows: Sequence[Row]) -> str:
    contexts = Counter(row.overhead.context for row in rows if row.overhead)
    context = max(contexts, key=contexts.__getitem__, default=0)

    def memory(row: Row) -> str:
        if not row.overhead:
            return ""
        size = show_size(row.bytes + row.overhead.bytes)
        return size if row.overhead.context == context else f"{size} at {row.overhead.context:,}"

    columns = {"File": list(map(_file_cell, rows)), "Size": [show_size(row.bytes) for row in rows]}
    if context:
        columns[f"Memory at {context:,} tokens"] = list(map(memory, rows))
    columns["KL divergence"] = list(map(_kl_cell, rows))
    columns["Same top token"] = [f"{row.score.top_token_agreement:.1%}" if row.score else "" for row in rows]
    alignments = ["---", *["---:"] * (len(columns) - 1)]
    lines = list(columns), alignments, *zip(*columns.values(), strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _method(release: Release) -> str:
    said = "KL divergence says how far a file's predictions are from the source's: lower is better, and 0 is the same."
    if scoring := release.scoring:
        said += f" It was measured by {_text(scoring.runtime or 'tensorroll eval')}"
        said += f" on {scoring.tokens:,} tokens of {_text(scoring.text)}."
    if any(row.overhead for row in release.rows):
        said += " Memory is what llama.cpp takes for the weights, the cache and its buffers, worked out for one user."
    return said


def _running_it(release: Release, publishing: Publishing) -> list[str]:
    """The blocks of code that download and run the usual size."""
    rows = release.own_rows
    usual = next((row for row in rows if row.label and row.label == publishing.usual), rows[len(rows) // 2])
    pattern = usual.name.replace("-00001-of-", "-*-of-")
    if any("/" in file.path for file in usual.files):
        pattern += "/*"
    download = shlex.join(["hf", "download", f"OWNER/{release.repository}", "--include", pattern, "--local-dir", "."])
    context = usual.overhead.context if usual.overhead else 0
    commands = [line.format(path=usual.name, context=context) for line in publishing.commands]
    blocks = [_code("sh", [download, *commands])]
    if publishing.python:
        blocks.append(_code("python", [line.format(path=usual.name) for line in publishing.python]))
    return blocks


def card(release: Release, source: Source, publishing: Publishing, commands: Sequence[Sequence[str]]) -> bytes:
    rows = release.own_rows
    merged = f", with the LoRA adapter {_named(source.adapter)} merged in" if source.adapter else ""
    blocks = [
        _front_matter(source, publishing),
        f"# {_text(release.repository)}",
        f"Quantized versions of {_named(source)}{merged}, made with tensorroll.",
    ]
    if any(row.label for row in rows):
        blocks.append(_LABELS)
    blocks += [_table(release.rows), _method(release)]
    if padded := [_text(str(row.ending)) for row in rows if row.padded]:
        blocks.append(_PADDED.format(", ".join(padded)))
    if any(row.score and row.score.kl is not None for row in rows):
        blocks.append(f"![KL divergence against size](./{plot.NAME})")
    blocks += [
        "## Running it",
        "In place of `OWNER`, write the name of this repository's owner.",
        *_running_it(release, publishing),
        "`sha256sum -c --ignore-missing SHA256SUMS` checks what you have downloaded.",
        "## How it was made",
        _code("sh", list(map(shlex.join, commands))),
    ]
    return SEAL.closed(without_surrogates("".join(f"{block}\n\n" for block in blocks)).encode())
