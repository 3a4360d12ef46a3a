import shlex
from pathlib import Path

from ..runtime.sizes import show_size
from . import flags
from .flags import FlagValues
from .terminal import Terminal, table

EXAMPLES = (
    "tensorroll release HuggingFaceTB/SmolLM2-135M-Instruct -o out/",
    "tensorroll release MODEL -o out/ --preset IQ3_M --compare theirs.gguf",
    "tensorroll release MODEL -o out/ --target compressed-tensors",
)
_OUT = flags.output(
    "--output -o DIR", "The folder to fill. Statistics and records go to DIR.work.", str, flags.REQUIRED
)
_COMPARE = flags.output(
    "--compare FILE", "Another's artifact, to measure and show beside these. It repeats.", list[Path]
)
_CALIBRATE = flags.quality("--calibrate", "A release always does, unless it is given --stats or --imatrix.")
FLAGS = flags.MODEL, _OUT, flags.FORCE, _COMPARE, _CALIBRATE, flags.TEXT, flags.TOKENS, *flags.PLANNING, *flags.RUNNING


def release(terminal: Terminal, given: FlagValues, model: str, output: str, compare: list[Path] | None) -> None:
    """Write a ladder of sizes, with a model card, ready to upload.

    It calibrates once and measures every file. Without budgets it makes the sizes that people download: for GGUF,
    eight presets from IQ2_M to Q8_0. Run it again to resume, or to add a size. It uploads nothing. Needs the
    calibrate extra.
    """
    from ..api.release import release
    from ..publishing.naming import as_argument

    calibration = {"text": given["text"], "tokens": given["tokens"]}
    ledger = release(model, output, given.budgets, given.planning, given.running, compare=compare or (), **calibration)
    rows = [
        (
            row.name if row.budget else f"{row.name} (compared)",
            show_size(row.bytes),
            show_size(row.bytes + row.overhead.bytes) if row.overhead else "",
            "not finite" if row.score.kl is None else f"{max(row.score.kl, 0):.5f}",
            f"{row.score.top_token_agreement:.1%}",
        )
        for row in ledger.rows
        if row.score
    ]
    memory_title = "memory" if any(row.overhead for row in ledger.rows) else ""
    titles = "file", "size", memory_title, "mean KL", "same top"
    upload = shlex.join(["hf", "upload", f"OWNER/{ledger.repository}", as_argument(output)])
    closing = f"Done in {terminal.seconds:.1f} s. Read {Path(output, 'README.md')}, then: {upload}"
    terminal.show(ledger.as_json(), [*table([titles, *rows], "<>>>>"), closing])
