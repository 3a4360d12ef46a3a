from pathlib import Path
from typing import Annotated

from typer import Argument

from ..runtime.sizes import TIME_LIMIT_SECONDS
from . import options as flag
from .terminal import terminal

EXAMPLES = ("tensorroll run program -o gpt2.gguf", "tensorroll run plan.json --memory 2GB -o gpt2.gguf")


def run(
    work: Annotated[Path, Argument(metavar="WORK", help="A plan, an IR or the folder of a program.")],
    output: flag.ArtifactPath,
    model: flag.ModelOverride = None,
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
    """Execute a plan, an IR or a program, and record it.

    OUT appears whole or not at all. A run that fails writes OUT.failed.json and leaves an earlier OUT alone.
    """
    with terminal(json, quiet) as shown:
        from ..api.run import run
        from .summaries import run_summary

        running = flag.run_options(locals())
        record = run(work, output, model, running)
        shown.show(*run_summary([Path(output)], [record], shown.seconds))
