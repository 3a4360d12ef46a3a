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
from ..sources.private import without_private
from ..sources.side_files import cleaned
from ..targets import open_artifact
from ..targets.restored import RestoredFolderTarget
from .run import prepared_run


def restore(artifact: str | Path, output: str | Path, running: RunOptions | None = None) -> Record:
    """Writes the tensors of any artifact of ours as plain safetensors with their names, shapes and dtypes.

    An output that ends in a slash, or is a folder already, also gets the files that a container carries.
    """
    to_folder = str(output).endswith("/") or Path(output).is_dir()
    if not to_folder and Path(output).suffix.lower() in (".gguf", ".json"):
        raise InputError(
            f"{output}: this command writes safetensors; end the name in .safetensors, or in / for a folder"
        )
    opened, running = open_artifact(Path(artifact)), running or RunOptions()
    place = Output(output, RestoredFolderTarget if to_folder else None, opened.files, running.force)
    with working(running, lambda: [path.absolute() for path in opened.files], [place.path]) as (resources,):
        refuse_damaged(opened, resources, header_only=True)
        files = {name: cleaned(name, opened.carried_file(name)) for name in opened.carried} if to_folder else None
        ir, stored = restoring_ir(opened.path, opened.restorables(), without_private(opened.restored_metadata()), files)
        ready = prepared_run(ir, target_of_ir(ir, stored), place, running, resources)
        refuse_damaged(opened, resources)
        record = ready.execute()
    if files is not None and "config.json" not in files:
        warn(f"{opened.path} carries no config or tokenizer; to load {output}, copy those from its source")
    return record
