"""Text as the model's tokens."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from ..models import Model
from ..runtime.documents import read_text
from ..runtime.errors import InputError
from ..runtime.observer import warn
from ..sources.special_tokens import chat_templates, special_tokens
from ..sources.tokenizer import read_tokenizer

_MOST_CHARACTERS_A_TOKEN = 16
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
        path = checkpoint.folder / "tokenizer.json"
        self.vocabulary = model.language("read").tokenizer if model.family else read_tokenizer(checkpoint)
        self._special = special_tokens(checkpoint, self.vocabulary)
        self.start = [self._special.ids["bos"]] if self._special.add_bos and "bos" in self._special.ids else []
        self._tokenizer = (
            Tokenizer.from_str(read_text(path))
            if path.exists()
            else transformers.AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=False
            ).backend_tokenizer
        )
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        return [id for id in self._tokenizer.encode(text, add_special_tokens=False).ids if id < self._rows]

    def windows(self, text: str, origin: object, length: int, most: int, spread: bool) -> Tensor:
        """Up to `most` sequences: the first ones or, with `spread`, ones from all over. A short text gives one."""
        ids = self.start + self.encode(text)
        if len(ids) < 16:
            raise InputError(f"{origin}: it has only {len(ids)} tokens; give a longer text")
        length = min(length, len(ids))
        whole = len(ids) // length
        count = min(whole, most)
        firsts = [(i * whole // count if spread else i) * length for i in range(count)]
        return torch.tensor([self.start + ids[first + len(self.start) : first + length] for first in firsts])

    def file_windows(self, path: Path, length: int, most: int, spread: bool) -> Tensor:
        text = read_text(path)
        if "\0" in text:
            raise InputError(f"{path}: it is binary or UTF-16; save it as UTF-8 text")
        # Tokenizing takes hundreds of bytes a character, so of a long file only what may be used is tokenized.
        if len(text) > most * (each := _MOST_CHARACTERS_A_TOKEN * length):
            step = len(text) // most if spread else each
            text = "".join(text[i * step : i * step + each] for i in range(most))
        return self.windows(text, path, length, most, spread)

    def openings(self, count: int) -> list[list[int]]:
        """A quarter open a chat, where there is a template; the rest start with a few fixed tokens or a random one."""
        chat, chance = self._chat_opening(), random.Random(0)
        plain = sorted(id for id in self.vocabulary.tokens.keys() - self.vocabulary.types.keys() if id < self._rows)
        found = [chat] * (count // 4) if chat else []
        found += [self.start + self.encode(text.rstrip(" ")) for text in _OPENINGS[: count * 3 // 8]]
        # Squaring favours early tokens, which are the common ones in a BPE vocabulary.
        return found + [[*self.start, plain[int(len(plain) * chance.random() ** 2)]] for _ in range(count - len(found))]

    def _chat_opening(self) -> list[int]:
        """Up to where the user starts typing, so that the model writes both sides."""
        if not (template := chat_templates(self._checkpoint).get("default")):
            return []
        names = {f"{role}_token": self.vocabulary.tokens[id] for role, id in self._special.ids.items()}
        renderer = transformers.PreTrainedTokenizerFast(tokenizer_object=self._tokenizer, **names)
        try:
            chat = renderer.apply_chat_template(
                [{"role": "user", "content": "@@@"}], chat_template=template, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            warn(f"the chat template fails ({error}), so the calibration text has no chats")
            return []
        return self.encode(chat.partition("@@@")[0].rstrip(" "))
