"""What a client may ask for. Anything else that would change the reply is refused by name, and never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from .errors import RequestError

_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "n_probs": (0,),
    "mirostat": (0,),
    "typical_p": (1, 1.0),
    "ignore_eos": (False,),
    "tool_calls": ([],),
    "annotations": ([],),
    "include_obfuscation": (False,),
}
"""Fields that we cannot honour, with the values at which they ask for nothing. Many clients always send them."""
_UNUSED = {"model", "user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key", "cache_prompt"}
"""Labels and hints, which cannot change a reply. There is one model, and it answers to any name."""
_UNSET_BY_MINUS_ONE = {"max_tokens", "max_completion_tokens", "n_predict", "seed"}
"""As in llama.cpp."""
MOST_PROMPTS = 32


def _is_idle(field: str, value: object) -> bool:
    if field in _UNUSED or (field in _UNSET_BY_MINUS_ONE and value == -1):
        return True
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
    max_tokens: int | None = Field(None, ge=1)
    n_predict: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    repeat_penalty: float | None = Field(None, ge=0.1, le=10)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.n_predict)), default=None)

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

    @model_validator(mode="before")
    @classmethod
    def _with_content(cls, given: Any) -> Any:
        """Clients give an empty reply back as null."""
        if isinstance(given, dict) and given.get("role") == "assistant" and given.get("content") is None:
            return given | {"content": ""}
        return given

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
        return min(filter(None, (super().token_limit, self.max_completion_tokens)), default=None)


class CompletionBody(_Body):
    prompts: list[str | list[int]] = Field(alias="prompt", max_length=MOST_PROMPTS)

    @field_validator("prompts", mode="before")
    @classmethod
    def _batched(cls, given: Any) -> Any:
        if _is_prompt(given):
            return [given]
        if not (isinstance(given, list) and all(map(_is_prompt, given))):
            raise ValueError("it must be a string, a list of tokens, or a list of those")
        return given


def _is_prompt(given: object) -> bool:
    are_tokens = isinstance(given, list) and all(type(token) is int for token in given)
    return are_tokens or isinstance(given, str)


Body = ChatBody | CompletionBody


def _refusal(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    param = ".".join(map(str, first["loc"]))[:200] or None
    if first["type"] == "extra_forbidden":
        message = f"{param}: this server does not support it; leave it out"
        return RequestError(message, param=param, code="unsupported_parameter")
    return RequestError(f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param=param)
