from typing import Annotated

from typer import Argument

from . import options as flag
from .terminal import terminal

EXAMPLE = "tensorroll inspect plan.json"


def inspect(
    path: Annotated[
        str, Argument(metavar="PATH", help="A checkpoint, statistics file, plan, IR, program, artifact or record.")
    ],
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Show what a checkpoint, document or artifact holds.

    For a plan: each tensor's choice, its runner-up and why.
    """
    with terminal(json, quiet) as shown:
        from .listings import describe

        shown.show(*describe(path))
