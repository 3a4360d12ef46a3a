"""A job's progress in OpenAI's shapes: whole, or as server-sent events. Both are made of the same pieces."""

import json
import time
import uuid
from collections.abc import AsyncIterator

from .bodies import Body, ChatBody
from .errors import RequestError
from .jobs import Progress
from .writer import Ending

Json = dict[str, object]


class Reply:
    def __init__(self, model: str, body: Body, progress: Progress) -> None:
        self._is_chat = isinstance(body, ChatBody)
        self._streams_usage = body.stream_options.include_usage
        self._progress = progress
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._identity: Json = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def accepted(self) -> None:
        """Comes first, while a refusal can still have its own status."""
        await self._next()

    async def whole(self) -> Json:
        pieces = []
        while isinstance(step := await self._next(), str):
            pieces.append(step)
        text = "".join(pieces)
        content: Json = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._identity | {"object": kind, "choices": [_choice(content, step.reason)], "usage": _usage(step)}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except RequestError as error:
            yield f"data: {json.dumps(error.as_json())}\n\n"
        else:
            yield "data: [DONE]\n\n"

    async def _chunks(self) -> AsyncIterator[Json]:
        if self._is_chat:
            yield self._chunk([_choice({"delta": {"role": "assistant", "content": ""}})])
        while isinstance(step := await self._next(), str):
            yield self._chunk([_choice({"delta": {"content": step}} if self._is_chat else {"text": step})])
        yield self._chunk([_choice({"delta": {}} if self._is_chat else {"text": ""}, step.reason)])
        if self._streams_usage:
            yield self._chunk([]) | {"usage": _usage(step)}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = self._identity | {"object": kind, "choices": choices}
        return chunk | {"usage": None} if self._streams_usage else chunk

    async def _next(self) -> str | Ending:
        step = await self._progress.get()
        if isinstance(step, RequestError):
            raise step
        return step


def _choice(content: Json, finish_reason: str | None = None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.completion_tokens,
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
    }
