"""What a row of training data says, in whichever of the usual shapes it is kept: a document, or a chat."""

import re
from typing import Any, NamedTuple

from ..runtime import limits
from ..runtime.errors import InputError, some
from .messages import ROLE_KEYS, Message, first_of, is_turn, messages_of, text_of, tools_of, unquoted

_CHATS = ("messages", "conversations", "conversation", "contents", "chat", "dialog", "dialogue")
_DOCUMENTS = ("text", "content")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "human", "user", "input", "inputs")
_CONTEXTS = ("input", "context")
_REPLIES = (
    "completion", "output", "response", "choices", "chosen", "solution", "answer", "assistant", "outputs", "target",
    "targets", "reply", "answers", "generated_solution", "preferred_output",
)  # fmt: skip
_SYSTEMS = ("system", "system_prompt", "instructions")
_REQUESTS = ("request", "request_body", "body")
_TOOLS = ("tools", "functions")
_STARTS_AS_JSON = re.compile(r'\s*(\{|\[\s*[\[{"])')
LEADING_KEYS = (*_CHATS, *_DOCUMENTS, *_PROMPTS, *_REQUESTS, "chosen")
"""Every row has one of these."""
KEYS = {*LEADING_KEYS, *_CONTEXTS, *_REPLIES, *_SYSTEMS, *_TOOLS, "history", "response_body"}


class Record(NamedTuple):
    """A prompt with its reply has both `messages` and `text`, which serves a model that has no chat template."""

    place: str
    """For errors."""
    text: str = ""
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    runs_on: bool = False
    """It is a piece of a plain text, and the next piece continues it."""


def is_message(value: object) -> bool:
    return isinstance(value, dict) and (value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"})


def record_of(place: str, row: object) -> Record:
    try:
        return _record(place, _fields(row))
    except RecursionError:
        raise limits.NESTING.refusal(place) from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _fields(row: object) -> dict[str, Any]:
    """By keys in lower case. Those of a logged request are lifted out of it."""
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, list):
        return {"messages": row}
    if not isinstance(row, dict):
        raise InputError('it is no object with keys; write each record like {"text": "..."}')
    fields = {key.lower(): value for key, value in row.items()}
    for key in (*_REQUESTS, "input"):
        request = unquoted(fields.get(key))
        if isinstance(request, dict) and (key in _REQUESTS or "messages" in request):
            del fields[key]
            return fields | _fields(request)
    return fields


def _record(place: str, fields: dict[str, Any]) -> Record:
    if fields.keys().isdisjoint(LEADING_KEYS):
        raise InputError(
            f'it has {f"only {some(fields)}" if fields else "no keys"}; each record needs "text", "messages", '
            '"conversations", "instruction" or "prompt". To have a file taken as plain text, end its name in .txt'
        )
    chat, document = unquoted(first_of(fields, _CHATS)), first_of(fields, _DOCUMENTS)
    has_messages = first_of(fields, ("messages",)) is not None
    if not (chat is None or has_messages or isinstance(chat, list)) and (document or _is_transcript(chat)):
        chat, document = None, document or chat
    if chat is None and document is not None:
        if not isinstance(document, str):
            raise InputError('its "text" must be a string')
        return Record(place, document)

    if _is_options(fields.get("choices")):
        lines = [text_of(fields.get("context")), *fields["choices"]]
        fields = fields | {"context": "\n".join(filter(None, lines)), "choices": None}
    prompt, reply = first_of(fields, _PROMPTS), _reply(first_of(fields, (*_REPLIES, "response_body")))
    text = document if isinstance(document, str) and not has_messages else ""
    if chat is not None:
        messages = _chat(chat)
    elif _is_chat(unquoted(prompt)):
        messages = _chat(unquoted(prompt))
    else:
        question = _question(fields)
        messages = _history(fields) + _said("user", question)
        # A completion runs on from its prompt, and any other reply is a paragraph of its own.
        gap = "" if "completion" in fields else "\n\n"
        text = gap.join(filter(None, [question, *(message["content"] for message in reply)]))
        if not messages and len(reply) == 1:  # Templates refuse a chat in which nobody asks.
            return Record(place, text)
    messages = _answered(messages, reply)
    if messages and messages[0]["role"] != "system":
        messages = _said("system", text_of(first_of(fields, _SYSTEMS))) + messages
    return Record(place, text, messages or None, tools_of(first_of(fields, _TOOLS)) or None)


def _said(role: str, text: str) -> list[Message]:
    return [{"role": role, "content": text}] if text else []


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and any(map(is_turn, value))


def _is_transcript(chat: object) -> bool:
    """A chat that is written out as one text, and is not damaged JSON."""
    return isinstance(chat, str) and not _STARTS_AS_JSON.match(chat)


def _is_options(choices: object) -> bool:
    """Those of a question, as against those of a server's response."""
    return isinstance(choices, list) and bool(choices) and all(isinstance(choice, str) for choice in choices)


def _is_completions(choices: object) -> bool:
    first = choices[0] if isinstance(choices, list) and choices else None
    return isinstance(first, dict) and (isinstance(first.get("message"), dict) or "finish_reason" in first)


def _chat(turns: object) -> list[Message]:
    if not isinstance(turns, list):
        raise InputError('its messages must be a list, and each must have a "role" and a "content"')
    messages = []
    for number, turn in enumerate(map(unquoted, turns)):
        if not isinstance(turn, dict):  # Bare texts take turns.
            messages += _said("assistant" if number % 2 else "user", text_of(turns[number]))
        elif turn.keys().isdisjoint(ROLE_KEYS) and first_of(turn, _PROMPTS):  # A question with its answer.
            messages += _said("system", text_of(first_of(turn, _SYSTEMS))) + _said("user", _question(turn))
            messages += _reply(first_of(turn, _REPLIES))
        else:
            messages += messages_of(turn)
    return messages


def _question(fields: dict[str, Any]) -> str:
    """As in Alpaca, an instruction may have an input."""
    prompt = text_of(first_of(fields, _PROMPTS))
    context = text_of(first_of(fields, _CONTEXTS))
    return f"{prompt}\n\n{context}" if context.strip() and context != prompt else prompt


def _history(fields: dict[str, Any]) -> list[Message]:
    """Earlier turns, as messages or as pairs of texts."""
    history = unquoted(fields.get("history"))
    if not isinstance(history, list):
        return []
    return _chat([turn for entry in history for turn in (entry if isinstance(entry, list) else [entry])])


def _reply(given: Any) -> list[Message]:
    """From a text, from messages, or from a server's whole response. One that only tells of an error has none."""
    value = unquoted(given)
    if _is_chat(value):
        return _chat(value)
    if is_turn(value):
        return messages_of(value)
    if _is_completions(value):
        return _reply(first_of(value[0], ("message", "text")))
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and first.get("type") in ("function_call", "reasoning"):
        return _chat(value)
    # An answer may itself be JSON text.
    if isinstance(value, dict) and (given is value or _is_completions(value.get("choices"))):
        inner = first_of(value, ("body", "choices", "output", "message", "messages"))
        if inner is not None or "error" in value:
            return _reply(inner)
    return _said("assistant", text_of(given))


def _answered(messages: list[Message], reply: list[Message]) -> list[Message]:
    """A preferred reply may repeat the whole chat, and a chat may already end in the answer that is also kept apart."""
    if any(message["role"] == "user" for message in reply[:2]) and len(reply) > len(messages):
        return reply
    if messages and messages[-1]["role"] == "assistant":
        return messages
    return messages + reply
