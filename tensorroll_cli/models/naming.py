"""A model's name in the parts that GGUF's convention has: base, size, fine-tune and version."""

import re

_SIZE = re.compile(r"(\d+x)?\d+([._]\d+)?[KMBT]|[AE]\d+([._]\d+)?[MB]", re.IGNORECASE)
_VERSION = re.compile(r"v\d+(\.\d+)*", re.IGNORECASE)
_TUNED = re.compile("instruct|chat|it|vision|lora", re.IGNORECASE)


def size_label(weights: int) -> str:
    power = min(max((len(str(weights)) - 1) // 3, 1), 4)
    count = weights / 1000**power
    return f"{count:.{int(count < 10)}f}{'KMBT'[power - 1]}"


def name_parts(title: str, weights: int) -> dict[str, str]:
    """In order, under GGUF's keys. A count in the name that is far from the model's is no size, as 128k is not."""
    parts = dict[str, list[str]](basename=[], size_label=[], finetune=[], version=[])
    words = list(filter(None, re.split(r"[-\s]", title.rpartition("/")[2])))
    for place, word in enumerate(words):
        later = bool(parts["size_label"] or parts["finetune"])
        if place and not parts["finetune"] and _SIZE.fullmatch(word) and not (word[-1] in "kK" and weights > 10**7):
            parts["size_label"].append(word.upper().replace("X", "x"))
        elif later and place == len(words) - 1 and _VERSION.fullmatch(word):
            parts["version"].append(word)
        else:
            parts["finetune" if later or (place and _TUNED.fullmatch(word)) else "basename"].append(word)
    parts["size_label"] = parts["size_label"] or [size_label(weights)]
    return {key: "-".join(words) for key, words in parts.items() if words}
