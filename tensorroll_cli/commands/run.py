from pathlib import Path

from . import flags
from .flags import FlagValues
from .terminal import Terminal

EXAMPLES = ("tensorroll run program -o gpt2.gguf", "tensorroll run plan.json --memory 2GB -o gpt2.gguf")
_WORK = flags.argument("WORK", "A plan, an IR or the folder of a program.")
FLAGS = _WORK, flags.OUT, flags.FORCE, flags.MODEL_OVERRIDE, *flags.RUNNING


def run(terminal: Terminal, given: FlagValues, work: Path, output: str, model: str | None) -> None:
    """Execute a plan, an IR or a program, and record it.

    OUT appears whole or not at all. A run that fails writes OUT.failed.json and leaves an earlier OUT alone.
    """
    from ..api.run import run
    from .summaries import run_summary

    record = run(work, output, model, given.running)
    terminal.show(*run_summary([Path(output)], [record], terminal.seconds))
