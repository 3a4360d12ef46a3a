from pathlib import Path

from . import flags
from .flags import FlagValues
from .terminal import Terminal

EXAMPLES = (
    "tensorroll restore whisper.roll.safetensors -o whisper/",
    "tensorroll restore smol.gguf -o smol.safetensors",
)
_OUT = flags.output(
    "--output -o OUT", "A safetensors file, or DIR/ for a folder. Its record goes to OUT.run.json.", str, flags.REQUIRED
)
FLAGS = flags.ARTIFACT, _OUT, flags.FORCE, *flags.RUNNING


def restore(terminal: Terminal, given: FlagValues, artifact: Path, output: str) -> None:
    """Write an artifact's weights as plain safetensors again.

    Every tensor gets its source's name, shape and dtype. The artifact's checksums are checked first. A folder also
    gets the config and the tokenizer that a container carries, so that transformers loads it as it is.
    """
    from ..api.restore import restore
    from .summaries import run_summary

    record = restore(artifact, output, given.running)
    terminal.show(*run_summary([Path(output)], [record], terminal.seconds))
