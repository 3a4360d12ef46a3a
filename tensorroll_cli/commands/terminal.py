"""A command's dealings with the terminal: progress, warnings, its result, its error and its exit status."""

import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from ..runtime import observer
from ..runtime.errors import TensorRollError


def printable(text: str) -> str:
    """Names come from files, so their control characters are spelt out and never reach the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def bars_wanted() -> bool:
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def table(rows: Sequence[Sequence[object]], align: str) -> list[str]:
    """Lines of columns; `align` has a < or a > for each. Cells are never cut or wrapped, so that grep finds them."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths, strict=True)).rstrip() for row in cells]


class Terminal(observer.Observer):
    def __init__(self, as_json: bool, quiet: bool) -> None:
        self._as_json, self._quiet = as_json, quiet
        self._warned: set[str] = set()
        self._started = time.perf_counter()
        self._has_shown = False

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @contextmanager
    def stage(self, label: str, total: int, unit: str) -> Iterator[observer.Advance]:
        if self._quiet or not bars_wanted():
            yield lambda done: None
            return
        from rich import progress
        from rich.console import Console

        amount = progress.DownloadColumn() if unit == "bytes" else progress.MofNCompleteColumn()
        unit_label = "" if unit == "bytes" else unit
        columns = f"{label:<12}", progress.BarColumn(), amount, unit_label, progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.advance(task, done)

    def warn(self, message: str) -> None:
        if not self._quiet and message not in self._warned:
            self._warned.add(message)
            typer.echo(f"warning: {printable(message)}", err=True)

    def note(self, message: str) -> None:
        if not self._quiet:
            typer.echo(printable(message), err=True)

    def show(self, document: object, lines: Sequence[str]) -> None:
        """The command's result, in whichever form was asked for."""
        self._has_shown = True
        if self._as_json:
            typer.echo(json.dumps(document, indent=1))
        elif not self._quiet:
            typer.echo("\n".join(map(printable, lines)))

    def fail(self, message: str, status: int) -> typer.Exit:
        typer.echo(f"error: {printable(message)}", err=True)
        if self._as_json and not self._has_shown:
            self.show({"error": message, "exit_status": status}, [])
        return typer.Exit(status)


@contextmanager
def open_terminal(as_json: bool, quiet: bool) -> Iterator[Terminal]:
    if quiet or not bars_wanted():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    terminal = Terminal(as_json, quiet)
    token = observer.current.set(terminal)
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield terminal
    except TensorRollError as error:
        raise terminal.fail(str(error), error.exit_status) from error
    except KeyboardInterrupt as error:
        raise terminal.fail("interrupted; the same command carries on", 130) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        from ..runtime.files import explained

        raise terminal.fail(str(explained(error, "output")), 1) from error
    except MemoryError as error:
        raise terminal.fail("out of memory; give a lower --memory", 1) from error
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        observer.current.reset(token)
