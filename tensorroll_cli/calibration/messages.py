"""Messages and tools, from the ways in which data sets and servers spell them to the way that chat templates take."""

import json
from typing import Any

from ..runtime.errors import InputError

Message = dict[str, Any]

ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "parts", "text")
_ROLES = {"human": "user", "prompter": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant")
_ROLES |= dict.fromkeys(("function", "observation", "function_response", "function-response", "tool_response"), "tool")
_CALLING_ROLES = ("function_call", "function-call", "tool_call")
"""ShareGPT's, for a turn whose text is a call."""
_KNOWN_ROLES = {*_ROLES, *_ROLES.values(), *_CALLING_ROLES}
_CALL_KEYS = ("tool_calls", "function_call")


def is_turn(value: object) -> bool:
    """An answer may be data that has a "role" or a "from" of its own, so the role must be a speaker's."""
    if not isinstance(value, dict) or value.keys().isdisjoint((*CONTENT_KEYS, *_CALL_KEYS)):
        return False
    return str(first_of(value, ROLE_KEYS)).strip().lower() in _KNOWN_ROLES


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of these that is there, and not empty."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "", [], {})), None)


def unquoted(value: Any) -> Any:
    """Tables and logs often keep a nested value as JSON text. Any other text stays as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{", "null"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _listed(value: Any) -> list[Any]:
    if not value:
        return []
    return value if isinstance(value, list) else [value]


def text_of(content: Any) -> str:
    """Not every template takes content in parts. Those that hold no text, such as images, are left out."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(map(_is_part, content)):
        return "".join(part if isinstance(part, str) else str(part.get("text") or "") for part in content)
    return json.dumps(content, ensure_ascii=False, default=str)


def _is_part(part: object) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and bool(part.keys() & {"type", "text"}))


def _parts(content: Any, kind: str) -> list[dict[str, Any]]:
    return [part for part in _listed(content) if isinstance(part, dict) and part.get("type") == kind]


def _call(given: Any) -> dict[str, Any]:
    """Servers log a call's arguments as JSON text, and templates take them as an object."""
    function = unquoted(given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise InputError('each of its tool calls must be an object with a "name" and "arguments"')
    arguments = unquoted(first_of(function, ("arguments", "input", "parameters"))) or {}
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    id = first_of(given, ("call_id", "id"))
    return call if id is None else {"id": id, **call}


def _result(id: Any, content: Any) -> Message:
    return {"role": "tool", "tool_call_id": id, "content": text_of(content)}


def messages_of(turn: dict[str, Any]) -> list[Message]:
    """One turn may hold several: the results of tools, and then what the user says."""
    match turn.get("type"):  # The items of OpenAI's Responses API that have no role.
        case "function_call":
            return [{"role": "assistant", "content": "", "tool_calls": [_call(turn)]}]
        case "function_call_output":
            return [_result(turn.get("call_id"), turn.get("output"))]
        case "reasoning":
            return []
    role, content = first_of(turn, ROLE_KEYS), first_of(turn, CONTENT_KEYS)
    if not isinstance(role, str):
        raise InputError('each of its messages must have a "role" and a "content", or "from" and "value"')
    role = role.strip().lower()
    calls = _listed(unquoted(first_of(turn, _CALL_KEYS))) + _parts(content, "tool_use")
    if role in _CALLING_ROLES:
        role = "assistant"
        if not isinstance(unquoted(content), str):
            calls, content = _listed(unquoted(content)), ""
    # A table leaves out a null content, as of a reply that only reasons.
    if not calls and turn.keys().isdisjoint(CONTENT_KEYS) and _ROLES.get(role, role) != "assistant":
        raise InputError(f'its {role} message has no "content"; each needs a "role" and a "content"')

    spelt = (*ROLE_KEYS, *CONTENT_KEYS, *_CALL_KEYS)
    message: Message = {"role": _ROLES.get(role, role), "content": text_of(content)}
    message |= {key: value for key, value in turn.items() if key not in spelt and value is not None}
    if calls:
        message["tool_calls"] = [_call(unquoted(call)) for call in calls]
    results = [_result(part.get("tool_use_id"), part.get("content")) for part in _parts(content, "tool_result")]
    return results if results and not message["content"] else [*results, message]


def tools_of(given: Any) -> list[dict[str, Any]]:
    """Each in the wrapping of OpenAI's chat API."""
    tools = []
    for tool in map(unquoted, _listed(unquoted(given))):
        if not isinstance(tool, dict):
            raise InputError('its "tools" must be a list of objects, or that list as JSON text')
        if "name" in tool and "function" not in tool:
            renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            renamed.pop("type", None)
            tool = {"type": "function", "function": renamed}
        tools.append(tool)
    return tools
