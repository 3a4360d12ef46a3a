"""Byte-level BPE saved as byte strings in the order of their rank: Mistral's tekken.json, and tiktoken's files."""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import NonNegativeInt

from ...runtime import limits
from ...runtime.documents import ExternalDocument, parse, read_json, read_text
from ...runtime.errors import InputError
from ..checkpoint import Checkpoint
from ..file_type import AGAIN
from .mistral_template import mistral_template
from .vocabulary import BYTE_LEVEL, LLAMA3_RULE, Tokenizer, TokenType, one_line

_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_SPELLING = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE)}
"""Byte-level BPE spells these with other characters, and the rest as in Latin-1."""
_FIRST_TEKKEN_SPECIALS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
"""Implied by a file that lists none."""
_TEKKEN_ROLES = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"}


class _Config(ExternalDocument):
    pattern: str
    version: str | None = None
    default_vocab_size: NonNegativeInt | None = None
    default_num_special_tokens: NonNegativeInt | None = None


class _Ranked(ExternalDocument):
    token_bytes: str


class _Special(ExternalDocument):
    rank: NonNegativeInt
    token_str: str


class _Configured(ExternalDocument):
    config: _Config


class _Tekken(_Configured):
    vocab: tuple[_Ranked, ...]
    special_tokens: tuple[_Special, ...] | None = None


def _ranked(path: Path, encoded: Iterable[str], rule: str, specials: Sequence[str] = ()) -> Tokenizer:
    """Any two tokens that spell a third are merged, as early as that third ranks."""
    try:
        texts = [base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLING) for token in encoded]
    except ValueError as error:
        raise InputError(f"{path}: a token is not in Base64; {AGAIN}") from error
    ranks = {text: rank for rank, text in enumerate(texts)}
    merges = []
    for text in texts:
        cuts = [(ranks[text[:at]], at) for at in range(1, len(text)) if text[:at] in ranks and text[at:] in ranks]
        merges += [f"{text[:at]} {text[at:]}" for _, at in sorted(cuts)]
    tokens = dict(enumerate([*specials, *texts]))
    types = dict.fromkeys(range(len(specials)), TokenType.CONTROL)
    return Tokenizer(path.name, BYTE_LEVEL, tokens, types, merges, (one_line(rule),), ignore_merges=True)


def read_tekken(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    """The special tokens come first, and the file may list more of the others than the model has."""
    file = parse(_Tekken, read_json(path), path)
    listed = {token.rank: token.token_str for token in file.special_tokens or ()} or dict(
        enumerate(_FIRST_TEKKEN_SPECIALS)
    )
    count = file.config.default_num_special_tokens or max(listed) + 1
    limits.SPECIAL_TOKENS.check(f"{path}: default_num_special_tokens", count)
    specials = [listed.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]
    size = file.config.default_vocab_size
    used = file.vocab[: max(size - count, 0)] if size else file.vocab
    tokenizer = _ranked(path, (token.token_bytes for token in used), file.config.pattern, specials)
    ids = {role: specials.index(text) for role, text in _TEKKEN_ROLES.items() if text in specials}
    version = file.config.version or (None if file.special_tokens else "v3")
    return replace(tokenizer, ids=ids, template=mistral_template(version, specials))


def with_tekkens_rule(tokenizer: Tokenizer, path: Path) -> Tokenizer:
    """The model was trained with tekken.json. Many a tokenizer.json that was made from it has Llama 3's split rule."""
    config = parse(_Configured, read_json(path), path).config
    template = mistral_template(config.version, {tokenizer.tokens[id] for id in tokenizer.types})
    return replace(tokenizer, split_rules=(one_line(config.pattern),), ignore_merges=True, template=template)


def is_tiktoken(data: bytes) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?[\w+/=]+ 0\r?\n", data))


def read_tiktoken(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    """The file has no split rule. transformers assumes Llama 3's, unless the checkpoint brings its own code."""
    own_code = checkpoint.side_file("tokenizer_config.json").get("auto_map")
    rule = "whatever its own code does" if own_code else LLAMA3_RULE
    return _ranked(path, read_text(path).split()[::2], rule)
