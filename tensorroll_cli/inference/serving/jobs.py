"""Requests wait their turn at the model, which has a thread of its own. All else runs in the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from ...runtime.observer import warn
from .bodies import Body
from .errors import RequestError
from .writer import Piece, Usage, Writer

MOST_JOBS = 16
"""The one that is being written, and those that wait."""

Progress = asyncio.Queue[Piece | Usage | RequestError]
"""A job's pieces of text, and then its count of tokens or its failure."""


class Jobs:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._thread = ThreadPoolExecutor(1, "writer")
        self._turn = asyncio.Lock()
        self._tasks = set[asyncio.Task[Usage]]()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, body: Body, client_left: Callable[[], Awaitable[None]]) -> Progress:
        if len(self) >= MOST_JOBS:
            message = f"the queue is full, with {MOST_JOBS} requests; try again when some have ended"
            raise RequestError(message, 429, code="rate_limit_exceeded")
        progress = Progress()
        task = asyncio.create_task(self._written(body, progress))
        watcher = asyncio.ensure_future(client_left())

        def finish(done: asyncio.Task[Usage]) -> None:
            self._tasks.remove(done)
            watcher.cancel()
            progress.put_nowait(_outcome(done))

        self._tasks.add(task)
        task.add_done_callback(finish)
        watcher.add_done_callback(lambda _: task.cancel())
        return progress

    async def _written(self, body: Body, progress: Progress) -> Usage:
        loop = asyncio.get_running_loop()
        cancelled = Event()

        def emit(piece: Piece) -> None:
            loop.call_soon_threadsafe(progress.put_nowait, piece)

        async with self._turn:
            try:
                return await loop.run_in_executor(self._thread, self._writer.write, body, emit, cancelled)
            finally:
                cancelled.set()

    def cancel_all(self) -> None:
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _outcome(task: asyncio.Task[Usage]) -> Usage | RequestError:
    if task.cancelled():
        return RequestError("the server is stopping; try again when it is back", 503)
    error = task.exception()
    if error is None:
        return task.result()
    if isinstance(error, RequestError):
        return error
    warn(f"a request failed: {error!r}")
    return RequestError("the model failed on this request; the server's own output says why", 500)
