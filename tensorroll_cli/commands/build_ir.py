from pathlib import Path

from . import flags
from .terminal import Terminal

EXAMPLES = ("tensorroll build-ir plan.json -o ir.json", "tensorroll build-ir short-plan.json --model MODEL -o ir.json")
_OUT = flags.output("--output -o IR", "The IR to write, as JSON.", str, flags.REQUIRED)
FLAGS = flags.argument("PLAN", "A plan, from `plan` or written by hand."), _OUT, flags.MODEL_OVERRIDE


def build_ir(shown: Terminal, plan: Path, output: str, model: str | None) -> None:
    """Compile a plan to ops that name no back end."""
    from ..api.build_ir import build_ir
    from ..api.inputs import open_model
    from ..planning.document import Plan
    from ..runtime.files import check_document_output, file_named
    from .results import BuildIrResult
    from .summaries import ir_line, op_counts

    document = Plan.read(plan)
    opened = open_model(model, document.source)
    check_document_output(path := file_named(output), [plan, *opened.checkpoint.files(), *document.guide_files.paths])
    ir = build_ir(document, opened)
    ir.write(path)
    result = BuildIrResult(path=str(path), target=ir.target, ops=op_counts(ir))
    shown.show(result.as_json(), [ir_line(path, ir)])
