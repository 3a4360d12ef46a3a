"""From tokens, as they come, to pieces of text that never have to be taken back."""

from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\ufffd"


class Decoder:
    """A token's text depends on those before it, and a character may take several tokens."""

    def __init__(self, tokenizer: Any, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = list(context)
        self._pending = list[int]()

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self.pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def pending_text(self) -> str:
        known = self._decoded(self._context)
        return self._decoded(self._context + self._pending)[len(known) :]

    def _decoded(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class StopFilter:
    """Passes text up to the first stop string, and holds back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def add(self, piece: str) -> str:
        if self.stopped:
            return ""
        text = self.held + piece
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            self.held = ""
            return text[: min(places)]
        safe = next((place for place in range(len(text)) if self._starts_a_stop(text[place:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _starts_a_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)
