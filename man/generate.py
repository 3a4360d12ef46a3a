"""Writes the man pages from the commands' own help, so that the two cannot differ."""

import inspect
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from tensorroll_cli import __version__
from tensorroll_cli.commands.app import app

EXIT_STATUSES = {
    "0": "Done.",
    "1": "The run, a verification or a gate failed.",
    "2": "Bad usage or input.",
    "3": "A toolchain that was asked for is unavailable.",
    "130": "Interrupted.",
}
ENVIRONMENT = {"NO_COLOR": "If not empty: no colour and no progress bars, as when standard error is not a terminal."}


def roff(text: str) -> str:
    escaped = text.replace("\\", "\\e").replace("-", "\\-").replace("`", "")
    return "\n".join("\\&" + line if line.startswith((".", "'")) else line or ".PP" for line in escaped.split("\n"))


def entries(items: dict[str, str]) -> str:
    return "\n".join(f".TP\n.B {roff(term)}\n{roff(text)}" for term, text in items.items())


def examples_of(command: str) -> Sequence[str]:
    return import_module(f"tensorroll_cli.commands.{command.replace('-', '_')}").EXAMPLES


def verbatim(lines: Sequence[str]) -> str:
    """With straight quotes, so that they can be pasted into a shell."""
    return "\n".join([".nf", *(roff(line).replace("'", "\\(aq") for line in lines), ".fi"])


def page(name: str, command: Any, usage: str, more: dict[str, str]) -> str:
    text = inspect.cleandoc(command.help)
    terms = {
        " ".join(filter(None, [", ".join(opt for opt in param.opts if opt.startswith("-")), param.metavar])): param.help
        for param in command.params
    }
    sections = {
        "NAME": roff(f"{name} - {text.splitlines()[0].rstrip('.')}"),
        "SYNOPSIS": roff(usage),
        "DESCRIPTION": roff(text),
        "OPTIONS": entries(terms | {"--help, -h": "Print the help."}),
        "EXIT STATUS": entries(EXIT_STATUSES),
        **more,
    }
    title = f'.TH {roff(name.upper())} 1 "" "tensorroll {__version__}" "Tensor Roll"\n'
    return title + "".join(f".SH {heading}\n{body}\n" for heading, body in sections.items())


def as_typed(param: Any) -> str:
    flag = f"{min(param.opts, key=len)} " * param.opts[0].startswith("-")
    return f"{flag}{param.metavar}{'...' * (param.nargs < 0)}"


def pages() -> dict[str, str]:
    group: Any = typer.main.get_command(app)
    listed = entries({f"tensorroll-{name}(1)": one.help.splitlines()[0] for name, one in group.commands.items()})
    first = [examples_of(name)[0] for name in ("quantize", "eval", "verify")]
    overview = {"COMMANDS": listed, "ENVIRONMENT": entries(ENVIRONMENT), "EXAMPLES": verbatim(first)}
    made = {"tensorroll.1": page("tensorroll", group, "tensorroll COMMAND [OPTIONS]", overview)}
    for name, command in group.commands.items():
        needed = [as_typed(param) for param in command.params if param.required]
        more = {"EXAMPLES": verbatim(examples_of(name)), "SEE ALSO": ".BR tensorroll (1)"}
        usage = " ".join(["tensorroll", name, *needed, "[OPTIONS]"])
        made[f"tensorroll-{name}.1"] = page(f"tensorroll-{name}", command, usage, more)
    return made


if __name__ == "__main__":
    for file, content in pages().items():
        Path(__file__).with_name(file).write_text(content)
