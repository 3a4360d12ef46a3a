"""From an artifact back to plain weights."""

from pathlib import Path

from ..execution.options import RunOptions, working
from ..execution.output import Output
from ..execution.record import Record
from ..execution.verification import refuse_damaged
from ..ir.lowering import target_of_ir
from ..ir.restoring import restoring_ir
from ..runtime.errors import InputError
from ..runtime.observer import warn
from ..targets import open_artifact
from ..targets.restored import RestoredFolderTarget
from .run import lowered


def restore(artifact: str | Path, output: str | Path, running: RunOptions | None = None) -> Record:
    """Writes the tensors of any artifact of ours as plain safetensors with their names, shapes and dtypes.

    An output that ends in a slash, or is a folder already, also gets the files that a container carries.
    """
    to_folder = str(output).endswith("/") or Path(output).is_dir()
    if not to_folder and Path(output).suffix.lower() in (".gguf", ".json"):
        raise InputError(
            f"{output}: this command writes safetensors; end the name in .safetensors, or in / for a folder"
        )
    found, running = open_artifact(Path(artifact)), running or RunOptions()
    place = Output(output, RestoredFolderTarget if to_folder else None, found.files, running.force)
    with working(running, lambda: [path.absolute() for path in found.files], [place.path]) as (resources,):
        refuse_damaged(found, resources, header_only=True)
        files = {name: found.carried_file(name) for name in found.carried} if to_folder else None
        ir, stored = restoring_ir(found.path, found.restorables(), found.restored_metadata(), files)
        ready = lowered(ir, target_of_ir(ir, stored), place, running, resources)
        refuse_damaged(found, resources)
        record = ready.execute()
    if files is not None and "config.json" not in files:
        warn(f"{found.path} carries no config or tokenizer; to load {output}, copy those from its source")
    return record
