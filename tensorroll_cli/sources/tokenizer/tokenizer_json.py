"""tokenizer.json, as the `tokenizers` library writes it."""

import base64
import re
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import NonNegativeInt, SkipValidation

from ...runtime.documents import ExternalDocument, parse, read_json
from ...runtime.errors import InputError
from ..checkpoint import Checkpoint
from ..file_type import AGAIN
from .added import Added, add
from .vocabulary import BPE, GPT2_RULE, SPACE, UNIGRAM, Normalizer, Tokenizer, TokenType, one_line

_RUNS_OF_SPACES = (" {2,}", " +")
_OUTER_SPACES, _SECOND_PREFIX = (r"\A +| +\z", ""), (rf"\A{SPACE}", 2 * SPACE)
"""Replacements by which transformers follows SentencePiece, as a pattern and its content."""
_ALTERNATIVE = re.compile(r"(?:\\.|[^\\|])+", re.DOTALL)


class _Added(Added):
    id: NonNegativeInt


class _Step(ExternalDocument):
    """A normalizer, a pre-tokenizer or a post-processor, or a sequence of them."""

    type: str
    normalizers: tuple["_Step", ...] = ()
    pretokenizers: tuple["_Step", ...] = ()
    processors: tuple["_Step", ...] = ()
    pattern: dict[str, str] = {}
    content: str = ""
    behavior: str = ""
    invert: bool = False
    individual_digits: bool = False
    use_regex: bool = True
    add_prefix_space: bool | None = None
    prepend_scheme: str | None = None
    precompiled_charsmap: str | None = None
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None
    single: tuple[dict[str, dict[str, str | int]], ...] = ()

    @property
    def leaves(self) -> list["_Step"]:
        parts = (*self.normalizers, *self.pretokenizers, *self.processors)
        return [leaf for part in parts for leaf in part.leaves] if self.type == "Sequence" else [self]

    @property
    def joins_spaces(self) -> bool:
        return self.type == "WhitespaceSplit" or (
            self.type == "Replace" and self.pattern.get("Regex") in _RUNS_OF_SPACES
        )

    @property
    def marks_spaces(self) -> bool:
        """Gemma's also splits at spaces, once none is left."""
        at_spaces = list(self.pattern.values()) == [" "] and (self.type == "Split" or self.content == SPACE)
        return at_spaces or self.type in ("Metaspace", "Prepend")

    @property
    def replacement(self) -> tuple[str | None, str] | None:
        return (self.pattern.get("Regex"), self.content) if self.type == "Replace" else None

    def isolated_pieces(self, pieces: Container[str]) -> list[str]:
        """SentencePiece's user-defined pieces, if all that it does is to keep those whole."""
        if (self.type, self.behavior, self.invert) != ("Split", "Isolated", False):
            return []
        pattern = self.pattern.get("Regex", "")
        texts = [re.sub(r"(?s)\\(.)", r"\1", escaped) for escaped in _ALTERNATIVE.findall(pattern)]
        is_literal = "|".join(map(re.escape, texts)) == pattern
        return texts if is_literal and all(text in pieces for text in texts) else []


class _Model(ExternalDocument):
    type: str | None = None
    vocab: dict[str, NonNegativeInt] | tuple[tuple[str, float], ...]
    merges: Annotated[list[Any] | None, SkipValidation] = None
    unk_token: str | None = None
    unk_id: NonNegativeInt | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    end_of_word_suffix: str | None = None
    continuing_subword_prefix: str | None = None

    @property
    def algorithm(self) -> str:
        """Old files do not name it."""
        if self.type:
            named = self.type
        elif isinstance(self.vocab, tuple):
            named = UNIGRAM
        else:
            named = "WordPiece" if self.merges is None else BPE
        marked = named == BPE and (self.end_of_word_suffix or self.continuing_subword_prefix)
        return "BPE that marks the parts of words" if marked else named


class _File(ExternalDocument):
    model: _Model
    added_tokens: tuple[_Added, ...] = ()
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


def read(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    file = parse(_File, read_json(path), path)
    model = file.model
    steps = [leaf for step in (file.normalizer, file.pre_tokenizer) if step for leaf in step.leaves]
    if isinstance(model.vocab, dict):
        tokens = {id: text for text, id in model.vocab.items()}
    else:
        tokens = {id: text for id, (text, _) in enumerate(model.vocab)}
    tokenizer = Tokenizer(
        path.name,
        model.algorithm,
        tokens,
        merges=_merges(path, model.merges or []),
        normalizer=Normalizer(nfc=any(step.type == "NFC" for step in steps)),
        wrapping=_wrapping(file.post_processor.leaves if file.post_processor else []),
    )
    if any(step.type == "ByteLevel" for step in steps):
        rules = tuple(rule for step in steps for rule in _split_rule(step))
        tokenizer = replace(
            tokenizer,
            algorithm=f"byte-level {tokenizer.algorithm}",
            split_rules=rules,
            ignore_merges=model.ignore_merges,
        )
    else:
        id_of = {text: id for id, text in tokenizer.tokens.items()}
        whole = [piece for step in steps for piece in step.isolated_pieces(id_of)]
        steps = [step for step in steps if not step.isolated_pieces(id_of)]
        tokenizer = replace(tokenizer, normalizer=_normalizer(path, steps), scores=_scores(tokenizer, model))
        tokenizer.types.update((id_of[piece], TokenType.USER_DEFINED) for piece in whole)
        tokenizer.types.update(_types(tokenizer, model))
        tokenizer.ids.update(("unk", id) for id, kind in tokenizer.types.items() if kind == TokenType.UNKNOWN)
    for token in file.added_tokens:
        add(tokenizer, token.id, token)
    return tokenizer


def _split_rule(step: _Step) -> list[str]:
    """What a step does, as the regular expressions that it splits by; otherwise its name."""
    if step.type == "ByteLevel":
        rules = ["a space before the text"] if step.add_prefix_space else []
        return [*rules, GPT2_RULE] if step.use_regex else rules
    if step.type == "Digits":
        return [r"\p{N}" if step.individual_digits else r"\p{N}+"]
    if step.type == "Split" and (step.behavior, step.invert) in (("Isolated", False), ("Removed", True)):
        return list(map(one_line, step.pattern.values()))
    return [] if step.type == "NFC" else [step.type]


def _merges(path: Path, merges: list[Any]) -> list[str]:
    try:
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    except TypeError as error:
        raise InputError(f"{path}: each merge must be a string or a pair of strings") from error


def _wrapping(steps: list[_Step]) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    for step in steps:
        if step.cls and step.sep:
            return (step.cls[0],), (step.sep[0],)
    for template in (step.single for step in steps if step.type == "TemplateProcessing"):
        names = [str(part["SpecialToken"].get("id")) if "SpecialToken" in part else None for part in template]
        text_at = names.index(None) if None in names else len(names)
        return tuple(filter(None, names[:text_at])), tuple(filter(None, names[text_at:]))
    return None


def _scores(tokenizer: Tokenizer, model: _Model) -> dict[int, float]:
    if isinstance(model.vocab, tuple):
        return {id: score for id, (_, score) in enumerate(model.vocab)}
    # SentencePiece merges the pair whose result scores highest, so a token scores by its earliest merge.
    ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(tokenizer.merges)))}
    return {id: -float(ranks.get(text, len(tokenizer.merges))) for id, text in tokenizer.tokens.items()}


def _types(tokenizer: Tokenizer, model: _Model) -> dict[int, TokenType]:
    tokens = tokenizer.tokens.items()
    of_bytes = {
        id: TokenType.BYTE for id, text in tokens if model.byte_fallback and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
    }
    return of_bytes | {id: TokenType.UNKNOWN for id, text in tokens if text == model.unk_token or id == model.unk_id}


def _normalizer(path: Path, steps: list[_Step]) -> Normalizer:
    try:
        table = base64.b64decode(next(filter(None, (step.precompiled_charsmap for step in steps)), ""))
    except ValueError as error:
        raise InputError(f"{path}: precompiled_charsmap is not in Base64; {AGAIN}") from error
    joins = any(step.joins_spaces for step in steps)
    known = ("NFC", "Precompiled", "Strip") if joins else ("NFC", "Precompiled")
    space_prefix = any(
        step.type == "Prepend"
        or (step.type == "Metaspace" and step.prepend_scheme != "never" and step.add_prefix_space is not False)
        for step in steps
    )
    is_implied = {_OUTER_SPACES: joins, _SECOND_PREFIX: space_prefix}
    implied = [replacement for replacement, holds in is_implied.items() if holds]
    steps = [step for step in steps if step.replacement not in implied]
    return Normalizer(
        nfc=any(step.type == "NFC" for step in steps),
        table=table,
        joins_spaces=joins,
        space_prefix=space_prefix,
        others=tuple(step.type for step in steps if not (step.type in known or step.joins_spaces or step.marks_spaces)),
    )
