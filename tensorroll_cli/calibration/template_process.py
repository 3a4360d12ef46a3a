"""Renders chat templates as transformers does. This file runs as a program, which limits its own time and memory.

Each line of its input is a request, and gets one line in answer. It imports nothing of the package, to stay small.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import psutil
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _Generation(Extension):
    """The tag only marks what a trainer's loss counts."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@cache
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _rendered(source: str, variables: dict[str, Any], most_characters: int) -> dict[str, str]:
    parts, length = [], 0
    try:
        for part in _compiled(source).generate(variables):
            length += len(part)
            if length > most_characters:
                return {"limit": "characters"}
            parts.append(part)
    except MemoryError:
        return {"limit": "memory"}
    except Exception as error:  # A template is a program, and may raise anything.
        return {"error": str(error)[:500] or type(error).__name__}
    return {"text": "".join(parts)}


def _serve(memory_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    most_bytes = psutil.Process().memory_info().vms + memory_bytes
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    for line in sys.stdin:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])  # Its signal ends the process.
        answer = _rendered(request["source"], request["variables"], request["characters"])
        seconds_left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps({**answer, "seconds_left": seconds_left}), flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
