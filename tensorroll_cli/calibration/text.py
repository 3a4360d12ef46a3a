"""Text as the model's tokens."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, pre_tokenizers
from torch import Tensor

from ..models import Model
from ..runtime.documents import read_text
from ..runtime.errors import InputError
from ..runtime.limits import LimitError
from ..runtime.memory import Memory
from ..runtime.observer import warn
from ..runtime.sizes import rounded
from ..runtime.text import without_surrogates
from ..sources.special_tokens import chat_templates, special_tokens
from ..sources.tokenizer import TEKKEN, read_tokenizer
from ..sources.tokenizer.vocabulary import BYTE_LEVEL, TokenType
from .chat_template import ChatTemplate
from .corpus import MOST_CHARACTERS_A_TOKEN, sample
from .records import Record

FEWEST_TOKENS = 16
# Only the first few tokens of a sequence, to start the model off in many kinds of writing. It writes the rest.
_OPENINGS = (
    "import ", "def ", "class ", "#include <", "function ", "package main\n", "SELECT ", "<!DOCTYPE html>\n",
    '{\n  "', "#!/bin/bash\n", "    for ", '"""', "The", "In", "# ", "Q: ", "Let $", "Chapter 1\n", "Abstract\n",
    "I", "Der", "La", "Once", "1.",
)  # fmt: skip


class Text:
    def __init__(self, model: Model, rows: int, memory: Memory | None = None) -> None:
        """`rows` are the embedding's. The cap of `memory` says how long a record may be."""
        self._memory = memory
        checkpoint = model.checkpoint
        self._rows, self._checkpoint = rows, checkpoint
        # tokenizer.json is read as it stands: transformers rebuilds some tokenizers with other split rules.
        path = checkpoint.path_of("tokenizer.json")
        self.vocabulary = model.language("read").tokenizer if model.has_family else read_tokenizer(checkpoint)
        self._special = special_tokens(checkpoint, self.vocabulary)
        self.start = [self._special.ids["bos"]] if self._special.add_bos and "bos" in self._special.ids else []
        self._tokenizer = (
            Tokenizer.from_str(read_text(path))
            if path.exists()
            else transformers.AutoTokenizer.from_pretrained(
                checkpoint.path_of("tokenizer_config.json").parent, trust_remote_code=False
            ).backend_tokenizer
        )
        if self.vocabulary.algorithm == BYTE_LEVEL and checkpoint.path_of(TEKKEN).exists():
            splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in self.vocabulary.split_rules]
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        text = without_surrogates(text)
        return [id for id in self._tokenizer.encode(text, add_special_tokens=False).ids if id < self._rows]

    def windows(self, ids: list[int], origin: object, length: int, most: int, spread: bool) -> Tensor:
        """Up to `most` sequences: the first ones or, with `spread`, ones from all over. A short text gives one."""
        ids = self.start + ids
        if len(ids) < FEWEST_TOKENS:
            raise InputError(f"{origin}: it has only {len(ids)} tokens; give a longer text")
        length = min(length, len(ids))
        whole = len(ids) // length
        count = min(whole, most)
        firsts = [(i * whole // count if spread else i) * length for i in range(count)]
        return torch.tensor([self.start + ids[first + len(self.start) : first + length] for first in firsts])

    def of_file(self, path: Path, length: int, most: int, spread: bool) -> list[int]:
        """Tokenizing takes hundreds of bytes a character, so only a sample for `most` sequences is tokenized."""
        with self._template() as template:

            def chat_text(record: Record) -> str | None:
                return None if self._is_formatted(record.text) else template.text_of(record)

            excerpts = sample(path, most, MOST_CHARACTERS_A_TOKEN * length, spread, chat_text, self._memory)
        ids = list[int]()
        for excerpt in excerpts:
            tokens = self.encode(excerpt.text)
            if excerpt.ends_document:  # As in training, a token stands between two documents.
                tokens += self.start or list(self._special.stops[:1])
            repeats_start = not ids and tokens[: len(self.start)] == self.start
            ids += tokens[len(self.start) :] if repeats_start else tokens
        return ids

    def _is_formatted(self, text: str) -> bool:
        """A prompt that starts with a control token has been through a template already."""
        first = self.encode(text[:64])[:1]
        return any(self.vocabulary.types.get(id) == TokenType.CONTROL for id in first)

    def shared_windows(self, paths: Sequence[Path], length: int, most: int) -> Tensor:
        """The files share the sequences evenly, as far as they reach. Those that cannot fill one are joined."""
        if len(paths) == 1:
            return self.windows(self.of_file(paths[0], length, most, True), paths[0], length, most, True)
        texts, joined = list[Tensor](), list[int]()
        for path in paths:
            ids = self.of_file(path, length, most if len(paths) <= most else 1, True)
            if not ids:
                raise InputError(f"{path}: it has no text; leave it out")
            if len(ids) >= length and len(paths) <= most:
                texts.append(self.windows(ids, path, length, most, True))
            else:
                joined += ids[: max(most * length // len(paths), 1) if len(paths) > most else length]
        if joined:
            filled = (joined * length)[: rounded(len(joined), length)] if texts or len(joined) > length else joined
            texts.append(self.windows(filled, paths[0], length, most, True))
        turns = sorted((at, number) for number, windows in enumerate(texts) for at in range(len(windows)))[:most]
        counts = Counter(number for _, number in turns)
        return torch.cat([texts[at][torch.arange(count) * len(texts[at]) // count] for at, count in counts.items()])

    def openings(self, count: int) -> list[list[int]]:
        """A quarter open a chat, where there is a template; the rest start with a few fixed tokens or a random one."""
        chat, chance = self._chat_opening(), random.Random(0)
        plain = sorted(id for id in self.vocabulary.tokens.keys() - self.vocabulary.types.keys() if id < self._rows)
        openings = [chat] * (count // 4) if chat else []
        openings += [self.start + self.encode(text.rstrip(" ")) for text in islice(cycle(_OPENINGS), count * 3 // 8)]
        # Squaring favours early tokens, which are the common ones in a BPE vocabulary.
        return openings + [
            [*self.start, plain[int(len(plain) * chance.random() ** 2)]] for _ in range(count - len(openings))
        ]

    def _template(self) -> ChatTemplate:
        tokens = {role: self.vocabulary.tokens[id] for role, id in self._special.ids.items()}
        sources = chat_templates(self._checkpoint, self.vocabulary)
        return ChatTemplate(self._checkpoint.source.model, sources, tokens)

    def _chat_opening(self) -> list[int]:
        """Up to where the user starts typing, so that the model writes both sides."""
        with self._template() as template:
            if not template.exists:
                return []
            try:
                chat = template.text_of(Record("a user's first message", messages=[{"role": "user", "content": "@@@"}]))
            except LimitError:
                raise
            except InputError as error:
                warn(f"{error}. The calibration text has no chats")
                return []
        return self.encode((chat or "").partition("@@@")[0].rstrip(" "))
