"""The `tensorroll` command."""

import gc
import json
import os
import sys
from typing import Annotated, Any

import typer

from .. import __version__
from . import build_ir, calibrate, doctor, eval, inspect, lower, plan, quantize, restore, run, verify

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


for module in (quantize, calibrate, eval, plan, build_ir, lower, run, restore, inspect, verify, doctor):
    name = module.__name__.rpartition(".")[2]
    examples = "".join(f"\n  {line}" for line in module.EXAMPLES)
    app.command(name.replace("_", "-"), epilog=f"\b\nExamples:{examples}")(getattr(module, name))


def main() -> None:
    # Work is spread over our own threads; a pool in NumPy's BLAS would only compete with them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and vocabularies make many objects and no garbage, and collecting costs a tenth of a small job.
    gc.set_threshold(200_000)
    try:
        if (status := app(prog_name="tensorroll", standalone_mode=False)) == 130:
            sys.stdout.flush()
            os._exit(status)  # A job may still be inside a kernel, which libraries that shut down would wait for.
        sys.exit(status)
    except typer.TyperException as error:
        usage: Any = error
        usage.show()
        if "--json" in sys.argv:
            typer.echo(json.dumps({"error": usage.format_message(), "exit_status": usage.exit_code}))
        sys.exit(usage.exit_code)
