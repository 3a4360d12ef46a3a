from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options as flag
from .terminal import terminal

EXAMPLES = ("tensorroll inspect plan.json", "tensorroll inspect smol.gguf --html report.html")


def inspect(
    path: Annotated[
        str, Argument(metavar="PATH", help="A checkpoint, statistics file, plan, IR, program, artifact or record.")
    ],
    html: Annotated[
        str | None, flag.output("--html", metavar="FILE", help="Write a report to look at, as one self-contained page.")
    ] = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Show what a checkpoint, document or artifact holds.

    For a plan: each tensor's choice, its runner-up and why. The page maps layers by tensors, and shows where the
    bytes and the loss went and what ran; for an artifact, keep its record beside it.
    """
    with terminal(json, quiet) as shown:
        from .listings import listing_of
        from .subjects import open_subject

        subject = open_subject(path)
        document, lines = listing_of(Path(path), subject)
        if html:
            from ..runtime.files import file_named
            from .report import write_report

            lines = [write_report(file_named(html), Path(path), subject)]
        shown.show(document, lines)
