from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options as flag
from .terminal import terminal

EXAMPLES = ("tensorroll build-ir plan.json -o ir.json", "tensorroll build-ir short-plan.json --model MODEL -o ir.json")


def build_ir(
    plan: Annotated[Path, Argument(metavar="PLAN", help="A plan, from `plan` or written by hand.")],
    output: Annotated[str, flag.output("--output", "-o", metavar="IR", help="The IR to write, as JSON.")],
    model: flag.ModelOverride = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Compile a plan to ops that name no back end."""
    with terminal(json, quiet) as shown:
        from ..api.build_ir import build_ir
        from ..api.inputs import open_model
        from ..planning.document import Plan
        from ..runtime.files import check_document_output, file_named
        from .results import BuildIrResult
        from .summaries import ir_line, op_counts

        document = Plan.read(plan)
        opened = open_model(model, document.source)
        check_document_output(
            path := file_named(output), [plan, *opened.checkpoint.files(), *document.guide_files.paths]
        )
        ir = build_ir(document, opened)
        ir.write(path)
        result = BuildIrResult(path=str(path), target=ir.target, ops=op_counts(ir))
        shown.show(result.as_json(), [ir_line(path, ir)])
