from pathlib import Path

from . import flags
from .terminal import Terminal

EXAMPLES = ("tensorroll build-ir plan.json -o ir.json", "tensorroll build-ir short-plan.json --model MODEL -o ir.json")
_OUT = flags.output("--output -o IR", "The IR to write, as JSON.", str, flags.REQUIRED)
FLAGS = flags.argument("PLAN", "A plan, from `plan` or written by hand."), _OUT, flags.FORCE, flags.MODEL_OVERRIDE


def build_ir(terminal: Terminal, plan: Path, output: str, model: str | None, force: bool) -> None:
    """Compile a plan to ops that name no back end."""
    from ..api.build_ir import build_ir
    from ..api.inputs import open_model
    from ..planning.document import Plan
    from ..runtime.documents import check_document_output
    from ..runtime.files import file_named
    from .results import BuildIrResult
    from .summaries import ir_line, op_counts

    document = Plan.read(plan)
    opened = open_model(model, document.source)
    path = file_named(output)
    check_document_output(path, [plan, *opened.checkpoint.files(), *document.guide_files.paths], force)
    ir = build_ir(document, opened)
    ir.write(path, force)
    result = BuildIrResult(path=str(path), target=ir.target, ops=op_counts(ir))
    terminal.show(result.as_json(), [ir_line(path, ir)])
