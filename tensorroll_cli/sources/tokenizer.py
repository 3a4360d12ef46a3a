"""A checkpoint's tokens and how text is split into them, from whichever files it has."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Any

from pydantic import NonNegativeInt, SkipValidation

from ..runtime.documents import ExternalDocument, is_present, parse, read_json, read_text
from ..runtime.errors import InputError
from .checkpoint import Checkpoint


class TokenType(IntEnum):
    """Numbered as SentencePiece numbers them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Tokenizer:
    file: str
    byte_level: bool
    """Byte-level BPE, with merges and split rules; otherwise SentencePiece, with scores."""
    tokens: dict[int, str]
    types: dict[int, TokenType]
    """Of the tokens that are not normal."""
    merges: list[str] = field(default_factory=list)
    split_rules: tuple[str, ...] = ()
    ignore_merges: bool = False
    scores: dict[int, float] = field(default_factory=dict)
    space_prefix: bool = False
    wrapping: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    """The tokens put before and after a text, where the file says."""


class _Added(ExternalDocument):
    id: NonNegativeInt
    content: str
    special: bool = False


class _Step(ExternalDocument):
    """A normalizer, a pre-tokenizer or a post-processor, or a sequence of them."""

    type: str
    normalizers: tuple["_Step", ...] = ()
    pretokenizers: tuple["_Step", ...] = ()
    processors: tuple["_Step", ...] = ()
    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    individual_digits: bool = False
    use_regex: bool = True
    add_prefix_space: bool | None = None
    prepend_scheme: str | None = None
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None
    single: tuple[dict[str, dict[str, str | int]], ...] = ()


class _Model(ExternalDocument):
    type: str = "BPE"
    vocab: dict[str, NonNegativeInt]
    merges: Annotated[list[Any], SkipValidation]
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _TokenizerFile(ExternalDocument):
    model: _Model
    added_tokens: tuple[_Added, ...] = ()
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


GPT2_RULE = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    folder = checkpoint.folder
    content = read_json(path) if is_present(path := folder / "tokenizer.json") else {}
    kind = content["model"].get("type", "BPE") if isinstance(content.get("model"), dict) else "BPE"
    if content and kind == "BPE":
        return _from_tokenizer_json(parse(_TokenizerFile, content, folder / "tokenizer.json"))
    if content:
        raise InputError(f"{folder / 'tokenizer.json'}: a {kind} tokenizer; only BPE ones can be carried over")
    if (folder / "tokenizer.model").exists():
        return _from_sentencepiece(checkpoint)
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return _from_vocab_and_merges(checkpoint)
    raise InputError(
        f"{folder}: no tokenizer; copy tokenizer.json, tokenizer.model, or vocab.json and merges.txt from the source"
    )


def _steps(step: _Step | None) -> list[_Step]:
    if step is None or step.type != "Sequence":
        return [step] if step else []
    return [leaf for part in (*step.normalizers, *step.pretokenizers, *step.processors) for leaf in _steps(part)]


def _split_rule(step: _Step) -> list[str]:
    """What a step does, as the regular expressions that it splits by; otherwise its name."""
    if step.type == "ByteLevel":
        return ["a space before the text"] * bool(step.add_prefix_space) + [GPT2_RULE] * step.use_regex
    if step.type == "Digits":
        return [r"\p{N}" if step.individual_digits else r"\p{N}+"]
    if step.type == "Split" and (step.behavior, step.invert) in (("Isolated", False), ("Removed", True)):
        return [rule.replace("\r", r"\r").replace("\n", r"\n") for rule in step.pattern.values()]
    return [] if step.type == "NFC" else [step.type]


def _merges(file: str, merges: list[Any]) -> list[str]:
    try:
        return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    except TypeError as error:
        raise InputError(f"{file}: each merge must be a string or a pair of strings") from error


def _with_added(tokenizer: Tokenizer, added: tuple[_Added, ...]) -> Tokenizer:
    for token in added:
        tokenizer.tokens[token.id] = token.content
        if tokenizer.types.get(token.id) not in (TokenType.UNKNOWN, TokenType.BYTE):
            control = token.special or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", token.content)
            tokenizer.types[token.id] = TokenType.CONTROL if control else TokenType.USER_DEFINED
    return tokenizer


def _wrapping(step: _Step | None) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    for leaf in _steps(step):
        if leaf.cls and leaf.sep:
            return (leaf.cls[0],), (leaf.sep[0],)
    for template in (leaf.single for leaf in _steps(step) if leaf.type == "TemplateProcessing"):
        names = [str(part["SpecialToken"].get("id")) if "SpecialToken" in part else None for part in template]
        text_at = names.index(None) if None in names else len(names)
        return tuple(filter(None, names[:text_at])), tuple(filter(None, names[text_at:]))
    return None


def _from_tokenizer_json(file: _TokenizerFile) -> Tokenizer:
    name, model, steps = "tokenizer.json", file.model, _steps(file.normalizer) + _steps(file.pre_tokenizer)
    tokens, wrapping = {id: text for text, id in model.vocab.items()}, _wrapping(file.post_processor)
    merges = _merges(name, model.merges)
    if any(step.type == "ByteLevel" for step in steps):
        rules = tuple(rule for step in steps for rule in _split_rule(step))
        found = Tokenizer(name, True, tokens, {}, merges, rules, model.ignore_merges, wrapping=wrapping)
        return _with_added(found, file.added_tokens)
    if not model.byte_fallback:
        raise InputError(f"{name}: its BPE is neither byte-level nor has byte fallback, so llama.cpp cannot run it")

    # SentencePiece merges the pair whose result scores highest, so a token scores by its earliest merge.
    ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))}
    scores = {id: -float(ranks.get(text, len(merges))) for id, text in tokens.items()}
    types = {id: TokenType.BYTE for id, text in tokens.items() if re.fullmatch(r"<0x[0-9A-F]{2}>", text)}
    if model.unk_token in model.vocab:
        types[model.vocab[model.unk_token]] = TokenType.UNKNOWN
    space_prefix = any(
        step.type == "Prepend"
        or (step.type == "Metaspace" and step.prepend_scheme != "never" and step.add_prefix_space is not False)
        for step in steps
    )
    found = Tokenizer(name, False, tokens, types, merges, scores=scores, space_prefix=space_prefix, wrapping=wrapping)
    return _with_added(found, file.added_tokens)


class _AddedElsewhere(ExternalDocument):
    listed: dict[str, NonNegativeInt]
    described: dict[NonNegativeInt, dict[str, str | bool]]


def _added_elsewhere(checkpoint: Checkpoint) -> tuple[_Added, ...]:
    described = checkpoint.side_file("tokenizer_config.json").get("added_tokens_decoder") or {}
    origin = f"{checkpoint.folder}: added tokens"
    found = parse(
        _AddedElsewhere, {"listed": checkpoint.side_file("added_tokens.json"), "described": described}, origin
    )
    return (
        *(_Added(id=id, content=text) for text, id in found.listed.items()),
        *(parse(_Added, {**fields, "id": id}, origin) for id, fields in found.described.items()),
    )


def _from_sentencepiece(checkpoint: Checkpoint) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor

    path = checkpoint.folder / "tokenizer.model"
    try:
        model = SentencePieceProcessor(model_file=str(path))
    except (RuntimeError, OSError, ValueError) as error:
        raise InputError(f"{path}: not a SentencePiece model; download it again, or run `git lfs pull`") from error
    ids = range(model.vocab_size())
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    found = Tokenizer(
        path.name,
        byte_level=False,
        tokens={id: model.id_to_piece(id) for id in ids},
        types={id: kind for kind, test in tests.items() for id in ids if test(id)},
        scores={id: model.get_score(id) for id in ids},
        space_prefix=model.encode("a", out_type=str)[0].startswith("\u2581"),
    )
    return _with_added(found, _added_elsewhere(checkpoint))


def _from_vocab_and_merges(checkpoint: Checkpoint) -> Tokenizer:
    """These files hold no split rule: it is implied by the tokenizer's class."""
    lines = read_text(checkpoint.folder / "merges.txt").split("\n")
    merges = [line.strip(" ") for line in lines if line.strip(" ") and not line.startswith("#version")]
    fields = {"vocab": read_json(checkpoint.folder / "vocab.json"), "merges": merges}
    vocab = parse(_Model, fields, checkpoint.folder / "vocab.json").vocab
    family = str(
        checkpoint.side_file("tokenizer_config.json").get("tokenizer_class")
        or checkpoint.side_file("config.json").get("model_type")
    )
    rule = {"gpt2": GPT2_RULE, "qwen": QWEN2_RULE}.get(family.lower()[:4], f"whatever {family} implies")
    found = Tokenizer("vocab.json", True, {id: text for text, id in vocab.items()}, {}, merges, (rule,))
    end = [_Added(id=vocab[text], content=text) for text in ("<|endoftext|>",) if text in vocab]
    return _with_added(found, (*end, *_added_elsewhere(checkpoint)))
