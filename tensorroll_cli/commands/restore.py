from pathlib import Path
from typing import Annotated

from typer import Argument

from ..runtime.sizes import TIME_LIMIT_SECONDS
from . import options as flag
from .terminal import terminal

EXAMPLES = (
    "tensorroll restore whisper.roll.safetensors -o whisper.safetensors",
    "tensorroll restore smol.gguf -o smol.safetensors",
)


def restore(
    artifact: Annotated[Path, Argument(metavar="ARTIFACT", help="A file or folder that `quantize` or `run` wrote.")],
    output: flag.ArtifactPath,
    backend: flag.Backend = "auto",
    device: flag.Device = None,
    simulator: flag.Simulator = None,
    time_limit: flag.TimeLimit = TIME_LIMIT_SECONDS,
    threads: flag.Threads = None,
    memory: flag.Memory = None,
    cluster: flag.Cluster = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Write an artifact's weights as plain safetensors again.

    Every tensor gets its source's name, shape and dtype. The artifact's checksums are checked first.
    """
    with terminal(json, quiet) as shown:
        from ..api.restore import restore
        from .summaries import run_summary

        running = flag.run_options(locals())
        record = restore(artifact, output, running)
        shown.show(*run_summary([Path(output)], [record], shown.seconds))
