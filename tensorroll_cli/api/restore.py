"""From an artifact back to plain weights."""

from pathlib import Path

from ..execution.options import RunOptions, working
from ..execution.record import Record
from ..execution.verification import refuse_damaged
from ..ir import restoring
from ..runtime.errors import InputError
from ..runtime.files import file_named
from ..sources.gguf.parts import read_whole
from ..targets import COMPRESSED
from ..targets.artifacts import locate
from ..targets.roll.container import Container
from .run import check_artifact, lowered


def restore(artifact: str | Path, output: str | Path, running: RunOptions | None = None) -> Record:
    """Writes the tensors of any artifact of ours as plain safetensors with their names, shapes and dtypes."""
    output, running = file_named(output), running or RunOptions()
    if output.suffix.lower() in (".gguf", ".json"):
        raise InputError(f"{output}: this command writes safetensors; end the name in .safetensors")
    artifact, files = (found := locate(Path(artifact)).whole()).path, found.files
    check_artifact(output, files)
    with working(running, lambda: [path.absolute() for path in files], [output]):
        refuse_damaged(artifact, running.threads, header_only=True)
        if found.target == "roll":
            ir, stored = restoring.from_container(Container(artifact))
        elif found.target == COMPRESSED:
            ir, stored = restoring.from_folder(artifact, files)
        else:
            ir, stored = restoring.from_gguf(artifact, read_whole(artifact))
        ready = lowered(ir, stored, output, None, running)
        refuse_damaged(artifact, running.threads)
        return ready.execute()
