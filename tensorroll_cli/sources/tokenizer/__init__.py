"""A checkpoint's tokens and how text is split into them, from whichever files it has. Any kind is read."""

from collections.abc import Callable
from pathlib import Path

from ...runtime.documents import is_present, read_bytes
from ...runtime.errors import InputError
from ..checkpoint import Checkpoint
from . import lists, ranks, sentencepiece_model, tokenizer_json
from .added import add_from_side_files
from .vocabulary import BYTE_LEVEL, Tokenizer

TEKKEN = "tekken.json"


def _model_file(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    """SentencePiece's format and tiktoken's go by the same file names."""
    if ranks.is_tiktoken(read_bytes(path)):
        return ranks.read_tiktoken(path, checkpoint)
    return sentencepiece_model.read(path, checkpoint)


def _tokenizer_json(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    tokenizer = tokenizer_json.read(path, checkpoint)
    tekken = checkpoint.path_of(TEKKEN)
    if tokenizer.algorithm == BYTE_LEVEL and is_present(tekken):
        return ranks.with_tekkens_rule(tokenizer, tekken)
    return tokenizer


_READERS: dict[str, Callable[[Path, Checkpoint], Tokenizer]] = {
    "tokenizer.json": _tokenizer_json,
    "tokenizer.model": _model_file,
    TEKKEN: ranks.read_tekken,
    "vocab.json": lists.read_vocab_and_merges,
    "tiktoken.model": _model_file,
    "spiece.model": _model_file,
    "sentencepiece.model": _model_file,
    "sentencepiece.bpe.model": sentencepiece_model.read_fairseq,
    "vocab.txt": lists.read_word_pieces,
}
"""The first file that is there is read."""


def read_tokenizer(checkpoint: Checkpoint, rows: int | None = None) -> Tokenizer:
    """A special token that no file gives an id is left out where the embedding's `rows` have no room for it."""
    for name, read in _READERS.items():
        path = checkpoint.path_of(name)
        if is_present(path):
            tokenizer = read(path, checkpoint)
            add_from_side_files(tokenizer, checkpoint, rows)
            return tokenizer
    raise InputError(
        f"{checkpoint.folder}: no tokenizer; copy tokenizer.json, tokenizer.model, tekken.json, "
        "or vocab.json and merges.txt from the source"
    )
