from pathlib import Path

from . import flags
from .terminal import Terminal

EXAMPLES = ("tensorroll inspect plan.json", "tensorroll inspect smol.gguf --html report.html")
_PATH = flags.argument("PATH", "A checkpoint, statistics file, plan, IR, program, artifact or record.", str)
FLAGS = _PATH, flags.output("--html FILE", "Write a report to look at, as one self-contained page."), flags.FORCE


def inspect(terminal: Terminal, path: str, html: str | None, force: bool) -> None:
    """Show what a checkpoint, document or artifact holds.

    For a plan: each tensor's choice, its runner-up and why. The page maps layers by tensors, and shows where the
    bytes and the loss went and what ran; for an artifact, keep its record beside it.
    """
    from .listings import listing_of
    from .subjects import open_subject

    subject = open_subject(path)
    document, lines = listing_of(Path(path), subject)
    if html:
        from ..runtime.files import file_named
        from .report import write_report

        lines = [write_report(file_named(html), Path(path), subject, force)]
    terminal.show(document, lines)
