"""A release's README.md, as the Hub reads it."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

import yaml

from ..runtime.claims import Seal
from ..runtime.sizes import show_size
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
    shown = "".join(one if one.isprintable() else " " for one in words)
    return re.sub(r"[^\w ,./-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", lambda found: f"&#{ord(found[0])};", shown)


def _shell(lines: Sequence[str]) -> str:
    body = "\n".join("".join(filter(str.isprintable, line)) for line in lines)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", body)), default=0))
    return f"{fence}sh\n{body}\n{fence}"


def _named(source: Source) -> str:
    return f"[{_text(source.name)}](https://huggingface.co/{source.hub_id})" if source.hub_id else _text(source.name)


def _front_matter(source: Source, publishing: Publishing) -> str:
    """A local model has no place in the Hub's tree, but the base that its own card names has."""
    card, own = source.card or Card(), source.adapter or source
    bases = [own.hub_id or source.hub_id] if own.hub_id or source.hub_id else list(card.base_models or ())
    relation = "quantized" if own.hub_id else "merge" if bases[1:] else "finetune"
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
    return f"---\n{yaml.safe_dump({key: one for key, one in keys.items() if one}, sort_keys=False, width=1 << 20)}---"


def _table(rows: Sequence[Row]) -> str:
    contexts = Counter(row.overhead.context for row in rows if row.overhead)
    context = max(contexts, key=contexts.__getitem__, default=0)

    def cells(row: Row) -> list[str]:
        name, parts = _text(row.name), f" and {len(row.files) - 1} more parts" * bool(row.label and row.files[1:])
        memory = [show_size(row.bytes + row.overhead.bytes) if row.overhead else ""] * bool(context)
        if row.overhead and row.overhead.context != context:
            memory[0] += f" at {row.overhead.context:,}"
        kl = "not finite" if not row.score or row.score.kl is None else f"{max(row.score.kl, 0):.4f}"
        first = f"[{name}](./{row.name}){parts}" if row.budget else f"*{name}* (not here)"
        return [first, show_size(row.bytes), *memory, kl, f"{row.score.top_token_agreement:.1%}" if row.score else ""]

    titles = [
        "File",
        "Size",
        *[f"Memory at {context:,} tokens"] * bool(context),
        "KL divergence",
        "Same top token",
    ]
    lines = titles, ["---", *["---:"] * len(titles[1:])], *map(cells, rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _method(release: Release) -> str:
    said = "KL divergence says how far a file's predictions are from the source's: lower is better, and 0 is the same."
    if scoring := release.scoring:
        said += f" It was measured by {_text(scoring.runtime or 'tensorroll eval')}"
        said += f" on {scoring.tokens:,} tokens of {_text(scoring.text)}."
    if any(row.overhead for row in release.rows):
        said += " Memory is what llama.cpp takes for the weights, the cache and its buffers, worked out for one user."
    return said


def card(release: Release, source: Source, publishing: Publishing, commands: Sequence[Sequence[str]]) -> bytes:
    own, repository = release.own, release.repository
    usual = next((row for row in own if row.label and row.label == publishing.usual), own[len(own) // 2])
    context = usual.overhead.context if usual.overhead else 0
    running = [line.format(path=usual.name, context=context) for line in publishing.commands]
    fetched = re.sub(r"-00001-of-", "-*-of-", usual.name) + "/*" * any("/" in one.path for one in usual.files)
    merged = f", with the LoRA adapter {_named(source.adapter)} merged in" if source.adapter else ""
    padded = [_text(str(row.ending)) for row in own if row.padded]
    blocks = [
        _front_matter(source, publishing),
        f"# {_text(repository)}",
        f"Quantized versions of {_named(source)}{merged}, made with tensorroll.",
        *[_LABELS] * any(row.label for row in own),
        _table(release.rows),
        _method(release),
        *[_PADDED.format(", ".join(padded))] * bool(padded),
        *[f"![KL divergence against size](./{plot.NAME})"] * any(row.score and row.score.kl is not None for row in own),
        "## Running it",
        "In place of `OWNER`, write the name of this repository's owner.",
        _shell(
            [shlex.join(["hf", "download", f"OWNER/{repository}", "--include", fetched, "--local-dir", "."]), *running]
        ),
        "`sha256sum -c --ignore-missing SHA256SUMS` checks what you have downloaded.",
        "## How it was made",
        _shell(list(map(shlex.join, commands))),
    ]
    return SEAL.closed("".join(f"{block}\n\n" for block in blocks).encode(errors="replace"))
