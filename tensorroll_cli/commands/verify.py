from pathlib import Path
from typing import Annotated

from typer import Argument

from ..errors import TensorRollError
from . import options as flag
from .terminal import terminal

EXAMPLE = "tensorroll verify smol.gguf"


def verify(
    artifact: Annotated[Path, Argument(metavar="ARTIFACT", help="A file that `quantize` or `run` wrote.")],
    threads: flag.Threads = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Check every byte of an artifact.

    It is compared with the checksums inside it and, if ARTIFACT.run.json is there, with that record.
    """
    with terminal(json, quiet) as shown:
        from .. import stages

        found = stages.verify(artifact, stages.RunOptions(threads=threads))
        record = f"and the file matches {found.record}" if found.record else "there is no record beside it"
        passed = f"OK: the header and {found.tensors_checked} tensors match their checksums, {record}"
        passed = passed if found.tensors_checked else f"OK: the file matches {found.record}"
        shown.show(found.as_json(), [f"{artifact}: {passed if found.ok else 'FAILED'}"])
        if not found.ok:
            raise TensorRollError(f"{artifact}: {'; '.join(found.problems)}; copy or build it again")
