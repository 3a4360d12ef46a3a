"""The names of a release's files, by GGUF's convention: Base-Size-Finetune-Version-Encoding."""

import re
import unicodedata

from ..models.naming import name_parts
from ..planning.budget import Budget

_UNITS = {"size": "{}", "bits": "{}bpw", "type": "{}", "preset": "{}", "fit": "fit{}", "max_kl": "kl{}"}


def _plain(text: str) -> str:
    """Safe in a URL, a shell and Markdown."""
    ascii = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.]+", "-", ascii).strip("-._")


def stem_of(title: str, weights: int) -> str:
    return _plain("-".join(name_parts(_plain(title.rpartition("/")[2])[:100] or "model", weights).values()))


def ending_of(budget: Budget) -> str:
    label = budget.label.upper() if budget.type else budget.label
    return _plain(_UNITS[budget.kind].format(label) + f"-c{budget.context}" * bool(budget.context))


def full_name(stem: str, ending: str, label: str | None) -> str:
    """The label comes last, where the Hub, llama.cpp and Ollama look for it."""
    return f"{stem}-{ending}" + f"-{label}" * bool(label and label != ending)
