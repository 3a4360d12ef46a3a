from pathlib import Path
from typing import Annotated

from typer import Argument

from ..runtime.errors import TensorRollError
from ..runtime.sizes import TIME_LIMIT_SECONDS
from . import options as flag
from .terminal import terminal

EXAMPLES = ("tensorroll verify smol.gguf", "tensorroll verify whisper.roll.safetensors --backend qsharp --blocks 32")


def verify(
    artifact: Annotated[Path, Argument(metavar="ARTIFACT", help="A file or folder that `quantize` or `run` wrote.")],
    blocks: Annotated[
        int | None,
        flag.roll("--blocks", metavar="N", help="Replay this many of a container's blocks through the gates."),
    ] = None,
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
    """Check every byte of an artifact.

    It is compared with the checksums inside it and, if ARTIFACT.run.json is there, with that record. With --blocks, or
    on cudaq or qsharp, sampled blocks also go through the circuit there, and must agree with the butterfly.
    """
    with terminal(json, quiet) as shown:
        from ..api.verify import verify
        from .summaries import counted

        running = flag.run_options(locals())
        found = verify(artifact, running, blocks=blocks)
        record = f"and the file matches {found.record}" if found.record else "there is no record beside it"
        passed = f"OK: the header and {found.tensors_checked} stored tensors match their checksums, {record}"
        passed = passed if found.tensors_checked else f"OK: the file matches {found.record}"
        lines = [f"{artifact}: {passed if found.ok else 'FAILED'}"]
        if found.ok and (done := found.replay):
            lines.append(
                f"  {counted(done.blocks, 'block')} replayed on {done.device}, to {done.largest_difference:.1g}"
            )
        shown.show(found.as_json(), lines)
        if not found.ok:
            remedy = "" if found.replay else "; copy or build it again"
            raise TensorRollError(f"{artifact}: {'; '.join(found.problems)}{remedy}")
