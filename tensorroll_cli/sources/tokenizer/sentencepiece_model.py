"""SentencePiece's model file, which is a protocol buffer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...runtime.documents import read_bytes
from ...runtime.errors import InputError
from ..checkpoint import Checkpoint
from ..file_type import AGAIN
from .vocabulary import BPE, UNIGRAM, Normalizer, Tokenizer, TokenType

_ALGORITHMS = {1: UNIGRAM, 2: BPE, 3: "whole words", 4: UNIGRAM}
"""By `model_type`. The last has only single characters, which Unigram splits in the same way."""


def read(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    from google.protobuf.message import DecodeError
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    data = read_bytes(path)
    processor = SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(data)
        tokenizer = _tokenizer_of(path.name, sentencepiece_model_pb2.ModelProto.FromString(data))
    except (RuntimeError, ValueError, DecodeError) as error:
        raise InputError(f"{path}: not a SentencePiece model; {AGAIN}") from error
    space_prefix = checkpoint.side_file("tokenizer_config.json").get("add_prefix_space")
    if isinstance(space_prefix, bool):
        tokenizer = replace(tokenizer, normalizer=replace(tokenizer.normalizer, space_prefix=space_prefix))
    ids = {"bos": processor.bos_id(), "eos": processor.eos_id(), "unk": processor.unk_id(), "pad": processor.pad_id()}
    return replace(tokenizer, ids={role: id for role, id in ids.items() if id >= 0})


def _tokenizer_of(file_name: str, model: Any) -> Tokenizer:
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    algorithm = _ALGORITHMS[trainer.model_type]
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        algorithm += " that does not mark a space at the start of a word"
    pieces = list(enumerate(model.pieces))
    tokens = {id: piece.piece for id, piece in pieces}
    if any(isinstance(text, bytes) for text in tokens.values()):  # As protobuf gives a string that is not UTF-8.
        raise ValueError("a piece is not UTF-8")
    return Tokenizer(
        file_name,
        algorithm,
        tokens=tokens,
        types={id: TokenType(piece.type) for id, piece in pieces if piece.type != TokenType.NORMAL},
        scores={id: piece.score for id, piece in pieces},
        normalizer=Normalizer(
            table=normalizer.precompiled_charsmap,
            joins_spaces=normalizer.remove_extra_whitespaces,
            space_prefix=normalizer.add_dummy_prefix,
        ),
    )


def read_fairseq(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    """Models from fairseq put four special tokens in place of SentencePiece's three."""
    tokenizer = read(path, checkpoint)
    specials = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    special_types = [TokenType.CONTROL, TokenType.CONTROL, TokenType.CONTROL, TokenType.UNKNOWN]
    return replace(
        tokenizer,
        tokens={id + 1: text for id, text in tokenizer.tokens.items()} | dict(enumerate(specials.values())),
        types={id + 1: kind for id, kind in tokenizer.types.items()} | dict(enumerate(special_types)),
        scores={id + 1: score for id, score in tokenizer.scores.items()},
        ids={role: id for id, role in enumerate(specials)},
    )
