"""Text as the model's tokens."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from ..models import Model
from ..runtime.documents import read_text
from ..runtime.errors import InputError
from ..runtime.observer import warn
from ..runtime.sizes import rounded
from ..sources.special_tokens import chat_templates, special_tokens
from ..sources.tokenizer import read_tokenizer
from .corpus import Record, is_data_set, sample

FEWEST_TOKENS, MOST_CHARACTERS_A_TOKEN = 16, 16
# Only the first few tokens of a sequence, to start the model off in many kinds of writing. It writes the rest.
_OPENINGS = (
    "import ", "def ", "class ", "#include <", "function ", "package main\n", "SELECT ", "<!DOCTYPE html>\n",
    '{\n  "', "#!/bin/bash\n", "    for ", '"""', "The", "In", "# ", "Q: ", "Let $", "Chapter 1\n", "Abstract\n",
    "I", "Der", "La", "Once", "1.",
)  # fmt: skip


class Text:
    def __init__(self, model: Model, rows: int) -> None:
        """`rows` are the embedding's."""
        self._rows, self._checkpoint = rows, (checkpoint := model.checkpoint)
        # tokenizer.json is read as it stands: transformers rebuilds some tokenizers with other split rules.
        path = checkpoint.path_of("tokenizer.json")
        self.vocabulary = model.language("read").tokenizer if model.family else read_tokenizer(checkpoint)
        self._special = special_tokens(checkpoint, self.vocabulary)
        self.start = [self._special.ids["bos"]] if self._special.add_bos and "bos" in self._special.ids else []
        self._tokenizer = (
            Tokenizer.from_str(read_text(path))
            if path.exists()
            else transformers.AutoTokenizer.from_pretrained(
                checkpoint.path_of("tokenizer_config.json").parent, trust_remote_code=False
            ).backend_tokenizer
        )
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
        return [id for id in self._tokenizer.encode(text, add_special_tokens=False).ids if id < self._rows]

    def windows(self, ids: list[int], origin: object, length: int, most: int, spread: bool) -> Tensor:
        """Up to `most` sequences: the first ones or, with `spread`, ones from all over. A short text gives one."""
        if len(ids := self.start + ids) < FEWEST_TOKENS:
            raise InputError(f"{origin}: it has only {len(ids)} tokens; give a longer text")
        length = min(length, len(ids))
        whole = len(ids) // length
        count = min(whole, most)
        firsts = [(i * whole // count if spread else i) * length for i in range(count)]
        return torch.tensor([self.start + ids[first + len(self.start) : first + length] for first in firsts])

    def of_file(self, path: Path, length: int, most: int, spread: bool) -> list[int]:
        """Tokenizing takes hundreds of bytes a character, so only a sample for `most` sequences is tokenized."""
        records = sample(path, most, each := MOST_CHARACTERS_A_TOKEN * length, spread)
        ids = list[int]()
        for number, record in enumerate(records):
            text = record.text or self._chat(record)
            first = number * each % (len(text) - each) if spread and len(text) > each else 0
            own = self.encode(text[first : first + each] if spread else text[: most * each])
            if is_data_set(path) and record.text:  # As in training, a token stands between two documents.
                own += self.start or list(self._special.stops[:1])
            ids += own[len(self.start) :] if not ids and own[: len(self.start)] == self.start else own
        return ids

    def shared_windows(self, paths: Sequence[Path], length: int, most: int) -> Tensor:
        """The files share the sequences evenly, as far as they reach. Those that cannot fill one are joined."""
        if len(paths) == 1:
            return self.windows(self.of_file(paths[0], length, most, True), paths[0], length, most, True)
        texts, joined = list[Tensor](), list[int]()
        for path in paths:
            if not (ids := self.of_file(path, length, most if len(paths) <= most else 1, True)):
                raise InputError(f"{path}: it has no text; leave it out")
            if len(ids) >= length and len(paths) <= most:
                texts.append(self.windows(ids, path, length, most, True))
            else:
                joined += ids[: max(most * length // len(paths), 1) if len(paths) > most else length]
        if joined:
            filled = (joined * length)[: rounded(len(joined), length)] if texts or len(joined) > length else joined
            texts.append(self.windows(filled, paths[0], length, most, True))
        turns = sorted((at, number) for number, own in enumerate(texts) for at in range(len(own)))[:most]
        counts = Counter(number for _, number in turns)
        return torch.cat([texts[at][torch.arange(count) * len(texts[at]) // count] for at, count in counts.items()])

    def openings(self, count: int) -> list[list[int]]:
        """A quarter open a chat, where there is a template; the rest start with a few fixed tokens or a random one."""
        chat, chance = self._chat_opening(), random.Random(0)
        plain = sorted(id for id in self.vocabulary.tokens.keys() - self.vocabulary.types.keys() if id < self._rows)
        found = [chat] * (count // 4) if chat else []
        found += [self.start + self.encode(text.rstrip(" ")) for text in islice(cycle(_OPENINGS), count * 3 // 8)]
        # Squaring favours early tokens, which are the common ones in a BPE vocabulary.
        return found + [[*self.start, plain[int(len(plain) * chance.random() ** 2)]] for _ in range(count - len(found))]

    @cached_property
    def _template(self) -> Any:
        """Renders messages; None if the checkpoint has no template."""
        if "default" not in (templates := chat_templates(self._checkpoint)):
            return None
        names = {f"{role}_token": self.vocabulary.tokens[id] for role, id in self._special.ids.items()}
        copy = transformers.PreTrainedTokenizerFast(tokenizer_object=self._tokenizer, chat_template=templates, **names)
        return partial(copy.apply_chat_template, tokenize=False)

    def _chat(self, record: Record) -> str:
        if not self._template:
            raise InputError(
                f'{record.place}: it has "messages", but {self._checkpoint.source.model} has no chat template; '
                'put a chat_template.jinja beside the weights, or give records with "text"'
            )
        try:
            return str(self._template(record.messages, tools=record.tools))
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"{record.place}: the chat template fails ({error})") from error

    def _chat_opening(self) -> list[int]:
        """Up to where the user starts typing, so that the model writes both sides."""
        try:
            chat = (
                self._chat(Record("writing text", messages=[{"role": "user", "content": "@@@"}]))
                if self._template
                else ""
            )
        except InputError as error:
            warn(f"{error}, so the calibration text has no chats")
            return []
        return self.encode(chat.partition("@@@")[0].rstrip(" "))
