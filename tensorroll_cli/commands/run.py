from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options as flag
from .terminal import terminal

EXAMPLE = "tensorroll run program -o gpt2.gguf"


def run(
    work: Annotated[Path, Argument(metavar="WORK", help="A plan, an IR or the folder of a program.")],
    output: flag.ArtifactPath,
    model: flag.ModelOverride = None,
    backend: flag.Backend = "auto",
    device: flag.Device = None,
    threads: flag.Threads = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Execute a plan, an IR or a program, and record it.

    OUT appears whole or not at all. A run that fails writes OUT.failed.json and leaves an earlier OUT alone.
    """
    with terminal(json, quiet) as shown:
        from .. import stages
        from .summaries import artifact_lines, artifacts_json

        record = stages.run(work, output, model, stages.RunOptions(backend=backend, device=device, threads=threads))
        closing = f"Done in {shown.seconds:.1f} s on {record.backend}."
        shown.show(artifacts_json([output], [record], shown.seconds), [*artifact_lines(output, record), closing])
