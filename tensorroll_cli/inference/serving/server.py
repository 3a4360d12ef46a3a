"""uvicorn on a thread of its own, so that signals stay with the caller."""

import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import transformers
import uvicorn

from .access import Access
from .jobs import Jobs
from .prompts import template_of
from .routes import application
from .writer import Writer

_GRACE_SECONDS = 2
"""For clients that are still sending, or do not read, when the server stops."""


@dataclass(frozen=True)
class Server:
    url: str
    writer: Writer
    jobs: Jobs
    _running: Future[None]

    def wait(self) -> None:
        """Until the caller is interrupted."""
        self._running.result()


class _Uvicorn(uvicorn.Server):
    """It would let every reply finish before it stopped."""

    def __init__(self, config: uvicorn.Config, jobs: Jobs) -> None:
        super().__init__(config)
        self._jobs = jobs

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._jobs.cancel_all()
        await super().shutdown(sockets)


@contextmanager
def serving(name: str, model: Any, tokenizer: Any, access: Access, listener: socket.socket) -> Iterator[Server]:
    with template_of(name, tokenizer) as template:
        writer = Writer(name, model, tokenizer, template)
        with closing(Jobs(writer)) as jobs, ThreadPoolExecutor(1, "server") as thread:
            config = uvicorn.Config(
                application(name, jobs, access),
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                proxy_headers=False,
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
            server = _Uvicorn(config, jobs)
            try:
                url = _url_of(listener)
                yield Server(url, writer, jobs, thread.submit(copy_context().run, server.run, [listener]))
            finally:
                server.should_exit = True


@contextmanager
def without_advice() -> Iterator[None]:
    """transformers would comment on the loading, and on the settings of each request."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
