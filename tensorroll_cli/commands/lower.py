from pathlib import Path

from ..runtime.errors import InputError
from . import flags
from .terminal import Terminal

EXAMPLES = ("tensorroll lower ir.json --backend cpu -o program", "tensorroll lower ir.json --backend cuda -o program")
_IR = flags.argument("IR", "An IR, from `build-ir` or written by hand.")
_OUT = flags.output("--output -o DIR", "The folder to write the program to.", Path, flags.REQUIRED)
FLAGS = _IR, _OUT, flags.FORCE, flags.BACKEND, flags.MODEL_OVERRIDE


def lower(terminal: Terminal, ir: Path, output: Path, backend: str, model: str | None, force: bool) -> None:
    """Place ops on a back end and fix every offset."""
    from ..api.inputs import open_model, read_stage
    from ..api.lower import lower
    from ..ir.ops import Ir
    from ..ir.program import HEADER, MANIFEST
    from ..runtime.claims import check_file_output
    from .results import LowerResult
    from .summaries import program_line

    document = read_stage(ir)
    if not isinstance(document, Ir):
        raise InputError(f"{ir}: not an IR; give the file that `build-ir` wrote")
    opened = open_model(model, document.source)
    program = lower(document, backend, opened)
    for name in (MANIFEST, HEADER, *program.sources):
        check_file_output(output / name, [ir, *opened.checkpoint.files()])
    program.write(output, force)
    manifest = program.manifest
    result = LowerResult(
        path=str(output), backend=manifest.backend, bytes=manifest.bytes, sources=tuple(manifest.sources)
    )
    terminal.show(result.as_json(), [program_line(output, manifest)])
