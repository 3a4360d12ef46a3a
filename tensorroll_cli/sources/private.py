"""What a checkpoint's settings say of the host that saved them: secrets and local paths. No output may carry those."""

import json
import re
from contextlib import suppress
from typing import Any

_ALWAYS = re.compile(r"_?name_or_path|cache_dir|proxies|(vocab|merges|tokenizer|special_tokens_map|added_tokens)_file")
_SECRET_KEY = re.compile(
    r"(?i)((.*[_.-])?(hf|hub|huggingface|auth|access|api|bearer|session|wandb)[_-]?)?token"
    r"|(.*[_.-])?((api|access|secret|private)[_-]?key|password|secret|credentials?|authorization)"
)
_SECRET = re.compile(r"\b(hf|api_org)_[A-Za-z0-9]{30,}|://[^/\s@]+:[^/\s@]+@")
"""A token of the Hub, or a password in a URL."""
_ABSOLUTE_PATH = re.compile(r"(file://)?(/[^/\n]+/|~/|[A-Za-z]:[/\\]|\\\\\w)[^\n]*")
_PATH_KEY = re.compile(r"(?i).*_(path|dir|file|folder)")
_WORDS_OF_THE_MODEL = re.compile(r"id2label|label2id|added_tokens_decoder|chat_template|\w+_tokens?")
"""Labels and tokens may look like paths, as AudioSet's /m/09x0r does."""


def _is_private_text(value: object) -> bool:
    return isinstance(value, str) and bool(_SECRET.search(value) or _ABSOLUTE_PATH.fullmatch(value))


def _is_private(key: str, value: object) -> bool:
    if _ALWAYS.fullmatch(key) or _SECRET_KEY.fullmatch(key):
        return type(value) is not int  # A table of ids may have any word as a key.
    if _WORDS_OF_THE_MODEL.fullmatch(key):
        return False
    if _PATH_KEY.fullmatch(key) and isinstance(value, str) and value.startswith("/"):
        return True
    return _is_private_text(value) or _is_private_text(key)


def without_private(value: Any) -> Any:
    """A JSON value without them, at any depth, and within text that is itself a JSON object."""
    if isinstance(value, dict):
        return {
            key: inner if _WORDS_OF_THE_MODEL.fullmatch(key) else without_private(inner)
            for key, inner in value.items()
            if not _is_private(key, inner)
        }
    if isinstance(value, list):
        return [without_private(item) for item in value if not _is_private_text(item)]
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            embedded = json.loads(value)
            cleaned = without_private(embedded)
            return value if cleaned == embedded else json.dumps(cleaned)
    return value
