"""The `tensorroll` command."""

import gc
import json
import os
import sys
from inspect import Signature, signature
from types import ModuleType
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from .. import __version__
from . import build_ir, calibrate, doctor, eval, inspect, lower, plan, quantize, release, restore, run, serve, verify
from .flags import EVERYWHERE, PANELS, FlagValues
from .terminal import open_terminal

app = typer.Typer(
    name="tensorroll",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "color": False},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tensorroll {__version__}")
        raise typer.Exit


@app.callback()
def tensorroll(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Name a safetensors checkpoint and a size; get the best model that fits.

    `quantize` does it all. It is plan, build-ir, lower and run in a row.
    """


class _InPanels(TyperCommand):
    """Typer's own panels need rich, which is slow to import and draws boxes around what people copy."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", *PANELS)}
        for param in self.get_params(ctx):
            if param.param_type_name == "argument":
                panels["Arguments"].append((str(param.metavar), getattr(param, "help", "")))
            elif record := param.get_help_record(ctx):
                panels[getattr(param, "rich_help_panel", None) or "Options"].append(record)
        for name, rows in panels.items():
            if rows:
                with formatter.section(name):
                    formatter.write_dl(rows)


def _register(module: ModuleType) -> None:
    """Makes a command of the module's function of the same name.

    The function's arguments are filled by name. `terminal` shows the result, `given` has the values of all flags,
    and any other is the value of that flag.
    """
    name = module.__name__.rpartition(".")[2]
    function = getattr(module, name)

    def command(**given: Any) -> None:
        with open_terminal(given["json"], given["quiet"]) as terminal:
            values = given | {"terminal": terminal, "given": FlagValues(given)}
            function(*(values[parameter] for parameter in signature(function).parameters))

    flags = (*module.FLAGS, *EVERYWHERE)
    examples = "".join(f"\n  {line}" for line in module.EXAMPLES)
    command.__signature__ = Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    epilog = f"\b\nExamples:{examples}"
    app.command(name.replace("_", "-"), cls=_InPanels, help=function.__doc__, epilog=epilog)(command)


_MODULES = quantize, release, calibrate, eval, serve, plan, build_ir, lower, run, restore, inspect, verify, doctor
for module in _MODULES:
    _register(module)


def main() -> None:
    # Work is spread over our own threads; a pool in NumPy's BLAS would only compete with them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and vocabularies make many objects and no garbage, and collecting costs a tenth of a small job.
    gc.set_threshold(200_000)
    try:
        status = app(prog_name="tensorroll", standalone_mode=False)
        if status == 130:
            sys.stdout.flush()
            os._exit(status)  # A job may still be inside a kernel, which libraries that shut down would wait for.
        sys.exit(status)
    except typer.TyperException as error:
        usage: Any = error
        usage.show()
        if "--json" in sys.argv:
            typer.echo(json.dumps({"error": usage.format_message(), "exit_status": usage.exit_code}))
        sys.exit(usage.exit_code)
