"""The paths under /v1."""

import time
from functools import partial

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from .access import Access
from .bodies import Body, ChatBody, CompletionBody
from .errors import RequestError
from .jobs import Jobs
from .replies import Reply

MOST_BODY_BYTES = 2 * 10**6
_PATHS = "POST /v1/chat/completions, POST /v1/completions or GET /v1/models"


def application(name: str, jobs: Jobs, access: Access) -> FastAPI:
    listing = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tensorroll"}

    async def admit(request: Request) -> None:
        access.check(request.headers)

    async def answer(request: Request, kind: type[Body]) -> Response:
        body = kind.parse(await _json_bytes(request))
        reply = Reply(name, body, jobs.start(body, partial(_disconnection, request)))
        await reply.accepted()
        if body.stream:
            return StreamingResponse(reply.events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        return JSONResponse(await reply.whole())

    app = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(admit)])

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [listing]})

    @app.get("/v1/models/{any_name:path}")
    async def model() -> Response:
        return JSONResponse(listing)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return await answer(request, CompletionBody)

    app.exception_handler(RequestError)(_refusal)
    for status in (404, 405):
        app.exception_handler(status)(partial(_no_route, status))
    return app


async def _refusal(request: Request, error: RequestError) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
    return JSONResponse(error.as_json(), error.status, headers)


async def _no_route(status: int, request: Request, error: Exception) -> Response:
    message = f"this server has no such path, or not for {request.method}; use {_PATHS}"
    return await _refusal(request, RequestError(message, status))


async def _json_bytes(request: Request) -> bytes:
    # A web page can post other types to any address. For this one its browser asks first, and we never agree.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise RequestError("the body must be JSON; send the header `Content-Type: application/json`", 415)
    data = bytearray()
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise RequestError("the body was cut short; send it again")
        data += message.get("body", b"")
        if len(data) > MOST_BODY_BYTES:
            raise RequestError(f"the body is past the limit of {MOST_BODY_BYTES:,} bytes; shorten it", 413)
        if not message.get("more_body"):
            return bytes(data)


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
