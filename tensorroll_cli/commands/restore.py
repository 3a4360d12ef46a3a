from pathlib import Path

from . import flags
from .flags import Given
from .terminal import Terminal

EXAMPLES = (
    "tensorroll restore whisper.roll.safetensors -o whisper.safetensors",
    "tensorroll restore smol.gguf -o smol.safetensors",
)
FLAGS = flags.ARTIFACT, flags.OUT, *flags.RUNNING


def restore(shown: Terminal, given: Given, artifact: Path, output: str) -> None:
    """Write an artifact's weights as plain safetensors again.

    Every tensor gets its source's name, shape and dtype. The artifact's checksums are checked first.
    """
    from ..api.restore import restore
    from .summaries import run_summary

    record = restore(artifact, output, given.running)
    shown.show(*run_summary([Path(output)], [record], shown.seconds))
