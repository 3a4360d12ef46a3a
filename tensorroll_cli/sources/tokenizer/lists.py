"""Vocabularies that are only lists. How they split text is implied by the tokenizer's class."""

from pathlib import Path

from pydantic import NonNegativeInt, RootModel

from ...runtime.documents import parse, read_json, read_text
from ..checkpoint import Checkpoint
from .added import Added, add
from .vocabulary import BYTE_LEVEL, GPT2_RULE, QWEN2_RULE, Normalizer, Tokenizer

_RULES = {"gpt2": GPT2_RULE, "qwen": QWEN2_RULE}


def read_vocab_and_merges(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    lines = read_text(path.with_name("merges.txt")).split("\n")
    merges = [line.strip(" ") for line in lines if line.strip(" ") and not line.startswith("#version")]
    vocab = parse(RootModel[dict[str, NonNegativeInt]], read_json(path), path).root
    settings = checkpoint.side_file("tokenizer_config.json")
    family = str(settings.get("tokenizer_class") or checkpoint.side_file("config.json").get("model_type"))
    rule = _RULES.get(family.lower()[:4], f"whatever {family} implies")
    tokenizer = Tokenizer(
        path.name,
        BYTE_LEVEL,
        {id: text for text, id in vocab.items()},
        merges=merges,
        split_rules=("a space before the text", rule) if settings.get("add_prefix_space") is True else (rule,),
        normalizer=Normalizer(nfc=rule == QWEN2_RULE),
    )
    end = "<|endoftext|>"
    if end in vocab:
        add(tokenizer, vocab[end], Added(content=end))
    return tokenizer


def read_word_pieces(path: Path, checkpoint: Checkpoint) -> Tokenizer:
    return Tokenizer(path.name, "WordPiece", dict(enumerate(read_text(path).removesuffix("\n").split("\n"))))
