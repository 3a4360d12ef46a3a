"""A job's progress in OpenAI's shapes: whole, or as server-sent events. Both are made of the same pieces."""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator

from .bodies import Body, ChatBody
from .errors import RequestError
from .jobs import Progress
from .writer import Piece, Usage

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
        texts = defaultdict[int, list[str]](list)
        choices = []
        while isinstance(step := await self._next(), Piece):
            texts[step.choice].append(step.text)
            if step.finish_reason:
                content = self._whole_content("".join(texts[step.choice]))
                choices.append(_choice(step, content))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._identity | {"object": kind, "choices": choices, "usage": _usage(step)}

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}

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
            yield self._chunk([_choice(Piece(0, ""), {"delta": {"role": "assistant", "content": ""}})])
        while isinstance(step := await self._next(), Piece):
            delta = {"content": step.text} if step.text else {}
            yield self._chunk([_choice(step, {"delta": delta} if self._is_chat else {"text": step.text})])
        if self._streams_usage:
            yield self._chunk([]) | {"usage": _usage(step)}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        chunk = self._identity | {"object": kind, "choices": choices}
        return chunk | {"usage": None} if self._streams_usage else chunk

    async def _next(self) -> Piece | Usage:
        step = await self._progress.get()
        if isinstance(step, RequestError):
            raise step
        return step


def _choice(piece: Piece, content: Json) -> Json:
    return {"index": piece.choice, **content, "logprobs": None, "finish_reason": piece.finish_reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
