"""The names of a release's files, by GGUF's convention: Base-Size-Finetune-Version-Encoding."""

import re
import unicodedata
from collections.abc import Iterable

from ..formats import FORMATS
from ..formats.presets import PRESETS
from ..models.naming import name_parts
from ..planning.budget import Budget
from ..runtime.errors import InputError

_UNITS = {"size": "{}", "bits": "{}bpw", "type": "{}", "preset": "{}", "fit": "fit{}", "max_kl": "kl{}"}


def _plain(text: str) -> str:
    """Safe in a URL, a shell and Markdown."""
    ascii = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.]+", "-", ascii).strip("-._")


def stem_of(title: str, weights: int) -> str:
    """How the files' names begin: the model's name, without the label that a GGUF source may have."""
    name = re.sub(rf"(?i)([-.]({'|'.join([*PRESETS, *FORMATS, 'GGUF'])}))+$", "", _plain(title.rpartition("/")[2]))
    return "-".join(name_parts(name[:100] or "model", weights).values())


def ending_of(budget: Budget) -> str:
    label = budget.label.upper() if budget.type else budget.label
    ending = _UNITS[budget.kind].format(label)
    return _plain(f"{ending}-c{budget.context}" if budget.context else ending)


def check_same(first: Budget | str, second: Budget) -> None:
    """Refuses two different budgets that give a file the same name."""
    if str(first).lower() != str(second).lower():
        raise InputError(f"{first} and {second} would have one name in a release; keep one of them, or give another -o")


def ladder_of(budgets: Iterable[Budget]) -> dict[str, Budget]:
    """The budgets by their endings, each once."""
    by_ending = dict[str, Budget]()
    for budget in budgets:
        check_same(by_ending.setdefault(ending_of(budget).lower(), budget), budget)
    return {ending_of(budget): budget for budget in by_ending.values()}


def full_name(stem: str, ending: str, label: str | None) -> str:
    """The label comes last, where the Hub, llama.cpp and Ollama look for it."""
    return f"{stem}-{ending}-{label}" if label and label != ending else f"{stem}-{ending}"


def as_argument(path: str) -> str:
    """The path, spelt so that no command takes it for a flag."""
    return f"./{path}" if path.startswith("-") else path
