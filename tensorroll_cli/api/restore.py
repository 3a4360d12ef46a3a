"""From an artifact back to plain weights."""

from pathlib import Path

from ..execution.options import RunOptions, working
from ..execution.record import Record
from ..execution.verification import refuse_damaged
from ..ir.lowering import target_of_ir
from ..ir.restoring import restoring_ir
from ..runtime.errors import InputError
from ..targets import open_artifact
from .run import claimed, lowered


def restore(artifact: str | Path, output: str | Path, running: RunOptions | None = None) -> Record:
    """Writes the tensors of any artifact of ours as plain safetensors with their names, shapes and dtypes."""
    if Path(output).suffix.lower() in (".gguf", ".json"):
        raise InputError(f"{output}: this command writes safetensors; end the name in .safetensors")
    found, running = open_artifact(Path(artifact)), running or RunOptions()
    output = claimed(output, found.files)
    with working(running, lambda: [path.absolute() for path in found.files], [output]) as (resources,):
        refuse_damaged(found, resources, header_only=True)
        ir, stored = restoring_ir(found.path, found.restorables(), found.restored_metadata())
        ready = lowered(ir, target_of_ir(ir, stored), output, running, resources)
        refuse_damaged(found, resources)
        return ready.execute()
