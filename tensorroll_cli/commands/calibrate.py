from pathlib import Path
from typing import Annotated

from ..runtime.sizes import show_size
from . import options as flag
from .terminal import terminal

EXAMPLES = (
    "tensorroll calibrate HuggingFaceTB/SmolLM2-135M-Instruct -o smol.stats",
    "tensorroll calibrate MODEL --text corpus.txt -o model.stats",
)


def calibrate(
    model: flag.Model,
    output: Annotated[str, flag.output("--output", "-o", metavar="STATS", help="The statistics file to write.")],
    text: flag.CalibrationText = None,
    revision: flag.Revision = None,
    threads: flag.Threads = None,
    memory: flag.Memory = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Measure what each matrix's errors would cost.

    The model writes its own text unless --text is given. Pass the result to --stats, for any budget. Needs the
    calibrate extra, and uses a GPU when torch has one.
    """
    with terminal(json, quiet) as shown:
        from ..api.calibrate import calibrate
        from .results import CalibrateResult

        found = calibrate(model, output, text, revision, flag.run_options(locals()))
        size, count = Path(output).stat().st_size, len(found.matrices)
        facts = {"path": output, "bytes": size, "matrices": count, "seconds": round(shown.seconds, 3)}
        summary = CalibrateResult.model_validate(dict(found) | facts).as_json()
        line = f"{output}: {show_size(size)}, {count} matrices measured on {found.tokens:,} tokens ({found.text})"
        shown.show(summary, [line, f"Done in {shown.seconds:.1f} s."])
