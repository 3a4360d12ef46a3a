from pathlib import Path

from ..runtime.sizes import show_size
from . import flags
from .flags import FlagValues
from .terminal import Terminal

EXAMPLES = (
    "tensorroll calibrate HuggingFaceTB/SmolLM2-135M-Instruct -o smol.stats",
    "tensorroll calibrate MODEL --text corpus.txt --text chats.jsonl --tokens 50000 -o model.stats",
)
_OUT = flags.output("--output -o STATS", "The statistics file to write.", str, flags.REQUIRED)
FLAGS = (
    flags.MODEL,
    _OUT,
    flags.FORCE,
    flags.TEXT,
    flags.TOKENS,
    flags.LORA,
    flags.REVISION,
    flags.TORCH_BACKEND,
    flags.DEVICE,
    flags.THREADS,
    flags.MEMORY,
)


def calibrate(
    terminal: Terminal, given: FlagValues, model: str, output: str, text: list[Path] | None, revision: str | None
) -> None:
    """Measure what each matrix's errors would cost.

    The model writes its own text unless --text is given. Pass the result to --stats, for any budget. Needs the
    calibrate extra, and uses a GPU when torch has one.
    """
    from ..api.calibrate import calibrate
    from .results import CalibrateResult

    manifest = calibrate(model, output, text, revision, given.running, tokens=given["tokens"], lora=given.lora)
    size = Path(output).stat().st_size
    count = len(manifest.matrices)
    facts = {"path": output, "bytes": size, "matrices": count, "seconds": round(terminal.seconds, 3)}
    summary = CalibrateResult.model_validate(dict(manifest) | facts).as_json()
    line = f"{output}: {show_size(size)}, {count} matrices measured on {manifest.tokens:,} tokens ({manifest.text})"
    terminal.show(summary, [line, f"Done in {terminal.seconds:.1f} s."])
