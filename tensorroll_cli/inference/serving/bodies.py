"""What a client may ask for. Anything else is refused by name, and never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from .errors import RequestError

_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "tool_calls": ([],),
    "annotations": ([],),
    "include_obfuscation": (False,),
}
"""Fields that we cannot honour, with the values at which they ask for nothing. Many clients always send them."""


def _is_idle(field: str, value: object) -> bool:
    # The type counts, since `logprobs: 0` asks for something and `logprobs: false` does not.
    return value is None or any(type(value) is type(idle) and value == idle for idle in _IDLE_VALUES.get(field, ()))


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {field: value for field, value in given.items() if not _is_idle(field, value)}


class _StreamOptions(_Fields):
    include_usage: bool = False


class _Body(_Fields):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None
    """A label for the client's own use."""

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(from_json(data))
        except ValidationError as error:
            raise _refusal(error) from error
        except ValueError as error:
            raise RequestError(f"the body is not JSON ({error}); send one JSON object, in UTF-8") from error


class _Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(map(_is_text_part, content)):
            raise ValueError('only text is supported; give a string, or parts with "type": "text" and a "text"')
        return "".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


class ChatBody(_Body):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


class CompletionBody(_Body):
    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _single(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        are_tokens = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (are_tokens or isinstance(prompt, str)):
            raise ValueError("it must be one string or one list of tokens; send each prompt in a request of its own")
        return prompt


Body = ChatBody | CompletionBody


def _refusal(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    param = ".".join(map(str, first["loc"]))[:200] or None
    if first["type"] == "extra_forbidden":
        message = f"{param}: this server does not support it; leave it out"
        return RequestError(message, param=param, code="unsupported_parameter")
    return RequestError(f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param=param)
