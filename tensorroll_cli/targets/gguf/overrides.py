"""The keys of --metadata, with the types that llama.cpp demands."""

import re
from collections.abc import Mapping

from ...runtime.errors import InputError
from ...runtime.sizes import NUMBER
from ...sources.gguf.header import Scalar, Value
from . import labels

_RESERVED = re.compile(r"general\.(architecture|alignment|quantization_version)|split\..*")
_OF_SHAPES = (
    *("block_count", "embedding_length", "feed_forward_length", "expert_feed_forward_length", "expert_count"),
    *("attention.head_count", "attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("rope.dimension_count", "vocab_size"),
)
"""llama.cpp checks the tensors against these."""
_TYPES: dict[str, type] = {"str": str, "int": int, "float": float, "bool": bool}
_EXAMPLES = {int: "a whole number from 0 to 4294967295", float: "a number", bool: "true or false"}


def overridden(metadata: Mapping[str, Value], given: Mapping[str, str]) -> dict[str, Value]:
    """A value has the type named before it, as in `int:5`; else that of the key it replaces; else it is text."""
    typed_prefixes = (f"{metadata.get('general.architecture')}.", "tokenizer.ggml.")
    keys = dict(metadata)
    for key, text in given.items():
        if key == labels.KEY:  # The container writes it.
            continue
        fixed = _RESERVED.fullmatch(key) or key in (typed_prefixes[0] + name for name in _OF_SHAPES)
        before = metadata.get(key, "")
        if fixed or not isinstance(before, Scalar):
            raise InputError(f"--metadata {key}: it follows from the checkpoint, and cannot be set")
        name, colon, rest = text.partition(":")
        if colon and name in _TYPES:
            keys[key] = _parsed(key, rest, _TYPES[name])
            if key in metadata and type(keys[key]) is not type(before):
                raise InputError(f"--metadata {key}: llama.cpp reads it as {type(before).__name__}, not {name}")
        elif key not in metadata and key.startswith(typed_prefixes):
            raise InputError(f"--metadata {key}: llama.cpp checks its type; write int:, float:, bool: or str: first")
        else:
            keys[key] = _parsed(key, text, type(before))
        if re.fullmatch(r"tokenizer\.ggml\.\w+_token_id", key):
            _check_token(key, keys[key], metadata.get("tokenizer.ggml.tokens"))
    return keys


def _check_token(key: str, value: Value, tokens: Value | None) -> None:
    if isinstance(tokens, list) and not (type(value) is int and value < len(tokens)):
        raise InputError(f"--metadata {key}: give the id of a token, from int:0 to int:{len(tokens) - 1}")


def _parsed(key: str, text: str, kind: type) -> Scalar:
    word = text.strip().lower()
    if kind is str:
        return text
    if kind is bool and word in ("true", "false"):
        return word == "true"
    if kind is int and re.fullmatch(r"\d{1,10}", word, re.ASCII) and int(word) < 1 << 32:
        return int(word)
    if kind is float and re.fullmatch(rf"[+-]?(?:{NUMBER})(e[+-]?\d+)?", word, re.ASCII) and abs(float(word)) < 3.4e38:
        return float(word)
    raise InputError(f"--metadata {key}={text}: give {_EXAMPLES[kind]}")
