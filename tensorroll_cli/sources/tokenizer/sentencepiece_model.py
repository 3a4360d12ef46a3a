"""SentencePiece's model file. Its library checks it, but does not tell most of what it states."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...runtime.documents import read_bytes
from ...runtime.errors import InputError
from ..checkpoint import Checkpoint
from ..file_type import AGAIN
from .vocabulary import BPE, UNIGRAM, Normalizer, Tokenizer, TokenType

# The numbers of fields in its protocol buffer: in the model, in a piece, in the trainer's and the normalizer's parts.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX = 3, 24
_TABLE, _SPACE_PREFIX, _JOINS_SPACES, _MARKS_SPACES = 2, 3, 4, 5
_ALGORITHMS = {b"\1": UNIGRAM, b"\2": BPE, b"\3": "whole words", b"\4": UNIGRAM}
"""The last has only single characters, which Unigram splits in the same way."""
_NO, _YES = b"\0", b"\1"


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value and its end."""
    value, start = data[at] & 127, at
    while data[at] > 127:
        at += 1
        value |= (data[at] & 127) << 7 * (at - start)
    return value, at + 1


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each one's number and its bytes as they are stored."""
    at = 0
    while at < len(data):
        tag, start = _varint(data, at)
        if tag & 7 == 2:
            length, start = _varint(data, start)
            at = start + length
        else:
            at = start + {1: 8, 5: 4}[tag & 7] if tag & 7 else _varint(data, start)[1]
        yield tag >> 3, data[start:at]


def read(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor()
        model.load_from_serialized_proto(data := read_bytes(path))
        found = _stated(path.name, data)
    except (RuntimeError, ValueError, LookupError, struct.error) as error:
        raise InputError(f"{path}: not a SentencePiece model; {AGAIN}") from error
    if isinstance(prefix := checkpoint.side_file("tokenizer_config.json").get("add_prefix_space"), bool):
        found = replace(found, normalizer=replace(found.normalizer, space_prefix=prefix))
    ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id(), "pad": model.pad_id()}
    return replace(found, ids={role: id for role, id in ids.items() if id >= 0})


def _stated(name: str, data: bytes) -> Tokenizer:
    parts = list(_fields(data))
    pieces = [dict(_fields(part)) for number, part in parts if number == _PIECE]
    trainer, normalizer = (dict(_fields(dict(parts).get(number, b""))) for number in (_TRAINER, _NORMALIZER))
    algorithm = _ALGORITHMS[trainer.get(_ALGORITHM, b"\1")]
    if trainer.get(_SPACE_AS_SUFFIX) == _YES or normalizer.get(_MARKS_SPACES) == _NO:
        algorithm += " that does not mark a space at the start of a word"
    types = {id: TokenType(piece[_TYPE][0]) for id, piece in enumerate(pieces) if _TYPE in piece}
    return Tokenizer(
        name,
        algorithm,
        tokens={id: piece[_TEXT].decode() for id, piece in enumerate(pieces)},
        types={id: kind for id, kind in types.items() if kind != TokenType.NORMAL},
        scores={id: struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for id, piece in enumerate(pieces)},
        normalizer=Normalizer(
            table=normalizer.get(_TABLE, b""),
            joins_spaces=normalizer.get(_JOINS_SPACES) != _NO,
            space_prefix=normalizer.get(_SPACE_PREFIX) != _NO,
        ),
    )


def read_fairseq(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    """Models from fairseq put four special tokens in place of SentencePiece's three."""
    found, specials = read(path, checkpoint), {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    return replace(
        found,
        tokens={id + 1: text for id, text in found.tokens.items()} | dict(enumerate(specials.values())),
        types={id + 1: kind for id, kind in found.types.items()}
        | dict(enumerate([*[TokenType.CONTROL] * 3, TokenType.UNKNOWN])),
        scores={id + 1: score for id, score in found.scores.items()},
        ids={role: id for id, role in enumerate(specials)},
    )
