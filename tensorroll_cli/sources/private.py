"""What a checkpoint's settings say of the host that saved them: secrets and local paths. No output may carry those."""

import json
import re
from contextlib import suppress
from typing import Any

_ALWAYS = re.compile(r"_?name_or_path|cache_dir|proxies|(vocab|merges|tokenizer|special_tokens_map|added_tokens)_file")
_SECRET_KEY = re.compile(
    r"(?i)((.*[_.-])?(hf|hub|huggingface|auth|access|api|bearer|session|refresh|wandb)[_-]?)?token"
    r"|(.*[_.-])?((api|access|secret|private|wandb)[_-]?key|pass(word|wd|phrase)|secrets?|credentials?|cookies?)"
    r"|(.*[_.-])?auth(orization)?"
)
_SECRET = re.compile(
    r"\b(hf|api_org|gh[pousr]|github_pat)_\w{30,}|\b(sk|glpat|xox[abprs])-[\w-]{20,}|\bA[KS]IA[A-Z0-9]{16}\b"
    r"|\bBearer [\w.+/=-]{20,}|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|://[^/\s@]+:[^/\s@]+@|://\S+[?&](?i:[\w-]*(token|key|sig|signature|secret|password))="
)
"""The tokens of well-known services, and a password or a signature in a URL."""
_TOKEN_KEY = re.compile(r"(?i).*tokens?")
_RANDOM_TEXT = re.compile(r"(?=.*[A-Za-z0-9]{16})(?=.*\d)[\w.+/=-]{20,}", re.ASCII)
"""Unlike any special token of a vocabulary."""
_ABSOLUTE_PATH = re.compile(r"(file://)?(/[^/\n]+/|~/|[A-Za-z]:[/\\]|\\\\\w)[^\n]*")
_HOME_FOLDER = re.compile(r"(?<![\w./-])(/(home|Users)/[^/\s]+|/root)/|\b[A-Za-z]:[/\\]+Users[/\\]")
"""Anywhere in a text, such as a command line."""
_PATH_KEY = re.compile(r"(?i).*[_.](path|dir|file|folder)")
_WORDS_OF_THE_MODEL = re.compile(r"id2label|label2id|added_tokens_decoder|\w*(template|prompts?)|\w+_tokens?")
"""Labels, prompts and tokens may look like paths, as AudioSet's /m/09x0r does."""


def is_private_text(value: object) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_SECRET.search(value) or _ABSOLUTE_PATH.fullmatch(value) or _HOME_FOLDER.search(value))


def _holds_a_credential(value: object) -> bool:
    """A list of special tokens is given up only for what is certainly a secret."""
    if isinstance(value, str):
        return bool(_SECRET.search(value) or _RANDOM_TEXT.fullmatch(value))
    return isinstance(value, dict | list) and bool(_SECRET.search(json.dumps(value)))


def _is_private(key: str, value: object) -> bool:
    if _ALWAYS.fullmatch(key) or _SECRET_KEY.fullmatch(key):
        return type(value) is not int  # A table of ids may have any word as a key.
    if _TOKEN_KEY.fullmatch(key) and _holds_a_credential(value):
        return True
    if _WORDS_OF_THE_MODEL.fullmatch(key):
        return False
    if _PATH_KEY.fullmatch(key) and isinstance(value, str) and value.startswith("/"):
        return True
    is_embedded_json = isinstance(value, str) and value.startswith("{") and without_private(value) != value
    return is_private_text(key) or (is_private_text(value) and not is_embedded_json)


def without_private(value: Any) -> Any:
    """A JSON value without them, at any depth, and within text that is itself a JSON object."""
    if isinstance(value, dict):
        return {
            key: inner if _WORDS_OF_THE_MODEL.fullmatch(key) else without_private(inner)
            for key, inner in value.items()
            if not _is_private(key, inner)
        }
    if isinstance(value, list):
        return [without_private(item) for item in value if not is_private_text(item)]
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            embedded = json.loads(value)
            cleaned = without_private(embedded)
            return value if cleaned == embedded else json.dumps(cleaned)
    return value
