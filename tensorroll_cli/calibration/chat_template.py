"""A chat as its model's template writes it. A template is a stranger's program, so another process runs it."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from ..runtime.errors import InputError, UnavailableError
from ..runtime.limits import Limit, LimitError
from ..runtime.observer import warn
from .messages import Message
from .records import Record

_REMEDY = "correct the template, or give a --text without chats"
SECONDS = Limit(5, "seconds of processor time", _REMEDY)
MEMORY = Limit(64 * 10**6, "bytes of memory", _REMEDY)
CHARACTERS = Limit(4 * 10**6, "characters for one chat", _REMEDY)
_PLAIN_ROLES = ("system", "user", "assistant")
_SECONDS_A_CHAT, _SECONDS_A_CHARACTER = 0.01, 1e-5
"""What each chat gives back of the time that earlier ones took. It is ten times what real templates need."""


class ChatTemplate:
    """A context manager. Its process starts with the first chat."""

    def __init__(
        self, model: str, sources: Mapping[str, str], tokens: Mapping[str, str], remedy: str = _REMEDY
    ) -> None:
        """`sources` are the templates by name, and `tokens` the special ones by role."""
        self._model, self._sources = model, sources
        self._remedy = remedy
        self._tokens = {f"{role}_token": text for role, text in tokens.items()}
        self._process: subprocess.Popen[str] | None = None
        self._seconds_left = float(SECONDS.most)
        self._checked = set[str]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None

    @property
    def exists(self) -> bool:
        return "default" in self._sources

    def text_of(self, record: Record) -> str | None:
        """None if there is no template, and the record has a plain text to take instead."""
        if not self.exists:
            if record.text:
                return None
            raise InputError(
                f"{record.place}: it is a chat, but {self._model} has no chat template; "
                'put a chat_template.jinja beside the weights, or give records with "text"'
            )
        errors = []
        for spelling in (list, _with_arguments_as_text, _with_short_ids, _in_turns):
            messages = spelling(record.messages or [])
            answer = self._render(messages, record.tools)
            if "text" in answer:
                self._report_ignored(record._replace(messages=messages), answer["text"])
                return str(answer["text"])
            errors.append(answer["error"])
        raise InputError(
            f"{record.place}: the chat template fails ({errors[0]}); correct that record, or else the template"
        )

    def prompt_of(self, messages: list[Message]) -> str:
        """The chat up to where the model replies. One that passes a limit costs later ones nothing."""
        if not self.exists:
            raise InputError(f"{self._model}: it has no chat template; send a prompt to /v1/completions")
        self._seconds_left = float(SECONDS.most)
        try:
            answer = self._render(messages, None, for_reply=True)
        except LimitError:
            self._stop()
            raise
        if "error" in answer:
            raise InputError(f"{self._model}: its chat template fails ({answer['error']}); {self._remedy}")
        return str(answer["text"])

    def _report_ignored(self, record: Record, text: str) -> None:
        """The first chat that has tools, or calls, is rendered again without them."""
        messages, ignored = record.messages or [], []
        if record.tools and "tools" not in self._checked:
            self._checked.add("tools")
            if self._render(messages, None).get("text") == text:
                ignored.append("tools")
        if "calls" not in self._checked and any("tool_calls" in message for message in messages):
            self._checked.add("calls")
            without = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
            if self._render(without, record.tools).get("text") == text:
                ignored.append("tool calls")
        if ignored:
            warn(
                f"{record.place}: the chat template of {self._model} ignores {' and '.join(ignored)}, "
                "so the chats are measured without them, as the model would be given them"
            )

    def _render(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, for_reply: bool = False
    ) -> dict[str, Any]:
        """The text or the template's error. A template that passes a limit is refused."""
        source = self._sources["tool_use" if tools and "tool_use" in self._sources else "default"]
        chat = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": for_reply}
        earned = _SECONDS_A_CHAT + _SECONDS_A_CHARACTER * len(str(chat))
        request = {
            "source": source,
            "variables": chat | self._tokens,
            "seconds": min(self._seconds_left + earned, SECONDS.most),
            "characters": CHARACTERS.most,
        }
        answer = self._ask(json.dumps(request, default=str))
        if "limit" in answer:
            raise self._refusal(MEMORY if answer["limit"] == "memory" else CHARACTERS)
        self._seconds_left = answer["seconds_left"]
        return answer

    def _ask(self, request: str) -> dict[str, Any]:
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout and process.stderr
        with suppress(BrokenPipeError):
            print(request, file=process.stdin, flush=True)
        if line := process.stdout.readline():
            return dict(json.loads(line))
        last_words = process.stderr.read().strip().rpartition("\n")[2]
        if process.wait() == -signal.SIGPROF:
            raise self._refusal(SECONDS)
        if "MemoryError" in last_words:
            raise self._refusal(MEMORY)
        cause = last_words[:200] or f"status {process.returncode}"
        raise LimitError(f"{self._model}: its chat template ended the process that ran it ({cause}); {self._remedy}")

    def _refusal(self, limit: Limit) -> LimitError:
        return replace(limit, remedy=self._remedy).refusal(f"{self._model}: its chat template")


def _start() -> "subprocess.Popen[str]":
    if not find_spec("jinja2"):
        raise UnavailableError("a chat template needs jinja2; run: pip install jinja2")
    command = [sys.executable, "-P", str(Path(__file__).with_name("template_process.py")), str(MEMORY.most)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def _with_arguments_as_text(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates join a call's arguments to other text."""

    def respelt(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        message | {"tool_calls": list(map(respelt, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _in_turns(messages: list[Message]) -> list[Message]:
    """Gemma's and Mistral's templates demand that the user starts, and that the two sides alternate.

    A chat that was cut from a longer one may start with a reply, which is then left out.
    """
    turns = list[Message]()
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] = "\n\n".join(filter(None, [turns[-1]["content"], message["content"]]))
        elif turns or role == "user":
            turns.append({"role": role, "content": message["content"]})
    is_plain = all(message["role"] in _PLAIN_ROLES and "tool_calls" not in message for message in messages)
    return turns if turns and is_plain else messages


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand ids of nine characters. Results are taken to come in the order of their calls."""
    respelt, calls, results = [], 0, 0
    for message in map(dict, messages):
        if "tool_calls" in message:
            numbered = enumerate(message["tool_calls"], calls)
            message["tool_calls"] = [call | {"id": f"call{number:05}"} for number, call in numbered]
            calls += len(message["tool_calls"])
        if message["role"] == "tool":
            message["tool_call_id"] = f"call{results:05}"
            results += 1
        respelt.append(message)
    return respelt
