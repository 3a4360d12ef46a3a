"""What is known of a tokenizer, whichever file it came from."""

from dataclasses import dataclass, field
from enum import IntEnum

BYTE_LEVEL, BPE, UNIGRAM = "byte-level BPE", "BPE", "Unigram"
"""The second and third work on characters, and spell a space as SPACE, as SentencePiece does."""
SPACE = "\u2581"

GPT2_RULE = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_RULE = QWEN2_RULE.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


class TokenType(IntEnum):
    """Numbered as SentencePiece numbers them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Normalizer:
    """What is done to a text before it is split."""

    nfc: bool = False
    table: bytes = b""
    """SentencePiece's compiled replacements."""
    joins_spaces: bool = False
    space_prefix: bool = False
    others: tuple[str, ...] = ()
    """By name."""


@dataclass(frozen=True)
class Tokenizer:
    file: str
    algorithm: str
    """One of the three above, or the name of another."""
    tokens: dict[int, str]
    types: dict[int, TokenType] = field(default_factory=dict)
    """Of the tokens that are not normal."""
    merges: list[str] = field(default_factory=list)
    split_rules: tuple[str, ...] = ()
    ignore_merges: bool = False
    scores: dict[int, float] = field(default_factory=dict)
    normalizer: Normalizer = Normalizer()
    wrapping: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    """The tokens put before and after a text, where the file says."""
    ids: dict[str, int] = field(default_factory=dict)
    """By role, where the file says: bos, eos, unk, pad."""
    strips_after: set[int] = field(default_factory=set)
    """The added tokens that take in the white space after them."""
    after_gaps: list[int] = field(default_factory=list)
    """The ids that a config gives to added tokens, and that transformers would not, as the id before is unused."""
    template: str | None = None
    """The chat template that the file implies."""


def one_line(rule: str) -> str:
    """A regular expression may hold a line end as it is, or as an escape."""
    return rule.replace("\r", r"\r").replace("\n", r"\n")
