"""Tokens that were added to a vocabulary after it was trained. They may be in any of four files."""

import re
from typing import Annotated

from pydantic import Field, RootModel

from ...runtime.documents import ExternalDocument, parse
from ..checkpoint import Checkpoint
from .vocabulary import Tokenizer, TokenType

_Id = Annotated[int, Field(ge=0, lt=1 << 31)]
_OWN_TYPES = (TokenType.UNKNOWN, TokenType.BYTE, TokenType.CONTROL)


class Added(ExternalDocument):
    content: str
    special: bool = False
    rstrip: bool | None = None


class _Described(ExternalDocument):
    added_tokens_decoder: dict[_Id, Added] | None = None


def add(tokenizer: Tokenizer, id: int, token: Added) -> None:
    if tokenizer.tokens.get(id) != token.content or tokenizer.types.get(id) not in _OWN_TYPES:
        control = token.special or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", token.content)
        tokenizer.types[id] = TokenType.CONTROL if control else TokenType.USER_DEFINED
    tokenizer.tokens[id] = token.content
    if token.rstrip:
        tokenizer.strips_after.add(id)


def add_from_side_files(tokenizer: Tokenizer, checkpoint: Checkpoint, rows: int | None) -> None:
    """As in transformers, a token that is known keeps its id, and one without a free id comes last."""
    id_of = {text: id for id, text in tokenizer.tokens.items()}
    unnumbered = []
    has_code = "auto_map" in checkpoint.side_file("tokenizer_config.json")  # That is what numbers its tokens.
    for id, token in sorted(_numbered(checkpoint).items()):
        if token.content in id_of:
            add(tokenizer, id_of[token.content], token)
        elif id in tokenizer.tokens and not tokenizer.file.endswith(".model"):  # Only there are spare pieces renamed.
            unnumbered.append(token)
        else:
            if id > 0 and id - 1 not in tokenizer.tokens and not has_code:
                tokenizer.after_gaps.append(id)
            id_of.pop(tokenizer.tokens.get(id, ""), None)
            add(tokenizer, id_of.setdefault(token.content, id), token)

    free = max(tokenizer.tokens, default=-1) + 1
    for token in (*unnumbered, *_named(checkpoint)):
        if token.content not in id_of and (rows is None or free < rows):
            add(tokenizer, id_of.setdefault(token.content, free), token)
            free += 1
        # Padding is sometimes an ordinary token such as "!", which must still be written out.
        elif token.content in id_of and re.fullmatch(r"<.+>|\[.+\]", token.content):
            add(tokenizer, id_of[token.content], token)


def _numbered(checkpoint: Checkpoint) -> dict[int, Added]:
    listed, described = "added_tokens.json", "tokenizer_config.json"
    ids = parse(RootModel[dict[str, _Id]], checkpoint.side_file(listed), checkpoint.path_of(listed)).root
    newer = parse(_Described, checkpoint.side_file(described), checkpoint.path_of(described)).added_tokens_decoder
    return {id: Added(content=text) for text, id in ids.items()} | (newer or {})


def _named(checkpoint: Checkpoint) -> list[Added]:
    """Those that have a role, in the order in which transformers adds them, and then those in lists."""
    settings = checkpoint.side_file("special_tokens_map.json") | checkpoint.side_file("tokenizer_config.json")
    roles = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    tokens = [settings.get(key) for key in dict.fromkeys([*roles, *settings]) if key.endswith("_token")]
    for several in map(settings.get, ("extra_special_tokens", "additional_special_tokens")):
        if isinstance(several, dict):
            tokens += several.values()
        elif isinstance(several, list):
            tokens += several
    texts = (token.get("content") if isinstance(token, dict) else token for token in tokens)
    return [Added(content=text, special=True) for text in texts if isinstance(text, str) and text]
