from pathlib import Path
from typing import Annotated

from typer import Argument

from ..runtime.errors import InputError
from . import options as flag
from .terminal import terminal

EXAMPLES = ("tensorroll lower ir.json --backend cpu -o program", "tensorroll lower ir.json --backend cuda -o program")


def lower(
    ir: Annotated[Path, Argument(metavar="IR", help="An IR, from `build-ir` or written by hand.")],
    output: Annotated[Path, flag.output("--output", "-o", metavar="DIR", help="The folder to write the program to.")],
    backend: flag.Backend = "auto",
    model: flag.ModelOverride = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Place ops on a back end and fix every offset."""
    with terminal(json, quiet) as shown:
        from ..api.inputs import open_model, read_stage
        from ..api.lower import lower
        from ..ir.ops import Ir
        from ..ir.program import HEADER, MANIFEST
        from ..runtime.files import check_output
        from .results import LowerResult
        from .summaries import program_line

        document = read_stage(ir)
        if not isinstance(document, Ir):
            raise InputError(f"{ir}: not an IR; give the file that `build-ir` wrote")
        opened = open_model(model, document.source)
        program = lower(document, backend, opened)
        for name in (MANIFEST, HEADER, *program.sources):
            check_output(output / name, [ir, *opened.checkpoint.files()])
        program.write(output)
        made = program.manifest
        result = LowerResult(path=str(output), backend=made.backend, bytes=made.bytes, sources=tuple(made.sources))
        shown.show(result.as_json(), [program_line(output, made)])
