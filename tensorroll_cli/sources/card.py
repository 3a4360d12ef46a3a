"""What the front matter of a model card says of the model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..runtime.documents import Document
from ..runtime.observer import warn
from ..runtime.text import without_surrogates

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_TAG = re.compile(r"[^/\\]+")
"""peft writes the path of a base into a tag."""
_LINK = re.compile(r"https?://\S+|\w[\w.-]*")
_UNSTATED = re.compile(r"(?i)|~|null|none|nil|\.?nan|n/a|true|false|-+|\[?more information needed\]?")
"""YAML's null, and what tools and templates leave in a field that nobody filled in."""


class Card(Document):
    license_name: str | None = None
    license_link: str | None = None
    task: str | None = None
    tags: tuple[str, ...] | None = None
    languages: tuple[str, ...] | None = None
    base_models: tuple[str, ...] | None = None
    """Hub ids. Trainers also write local paths there, which are left out."""


def is_stated(text: str) -> bool:
    return not _UNSTATED.fullmatch(text.strip())


def is_commit(name: str) -> bool:
    """The Hub's cache names folders so, and what is made from one often takes its name."""
    return bool(re.fullmatch(r"[0-9a-fA-F]{40}", name))


def _front_matter(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    block = re.match(r"\s*---[ \t]*\n(.*?)\n---", text, re.DOTALL)
    if not block:
        return {}
    import yaml  # It is slow to import.

    try:
        fields = yaml.load(block[1], yaml.BaseLoader)  # Every value stays text, as the language `no` must.
    except (yaml.YAMLError, RecursionError):
        warn(f"{path}: its front matter is not valid YAML, so the licence, tags and languages are left out")
        return {}
    return fields if isinstance(fields, dict) else {}


def read_card(folder: Path) -> tuple[str | None, Card]:
    return card_of(_front_matter(folder / "README.md"))


def card_of(front_matter: Mapping[str, object]) -> tuple[str | None, Card]:
    """The licence, and the rest."""

    def texts(key: str, shape: re.Pattern[str] | None = None) -> tuple[str, ...]:
        value = front_matter.get(key)
        listed = value if isinstance(value, list) else [value]
        words = (without_surrogates(text.strip()) for text in listed if isinstance(text, str))
        stated = (text for text in words if is_stated(text) and not is_commit(text))
        return tuple(dict.fromkeys(text for text in stated if not shape or shape.fullmatch(text)))

    def first(key: str, shape: re.Pattern[str] | None = None) -> str | None:
        return next(iter(texts(key, shape)), None)

    return first("license"), Card(
        license_name=first("license_name"),
        license_link=first("license_link", _LINK),
        task=first("pipeline_tag"),
        tags=texts("tags", _TAG) or None,
        languages=texts("language") or None,
        base_models=texts("base_model", HUB_ID) or None,
    )
