"""Whether an artifact is as it was written."""

from pathlib import Path

from ..backends import backend_name, backend_spec, open_backend, settled
from ..execution.options import RunOptions, working
from ..execution.replay import USUAL_BLOCKS, replay
from ..execution.verification import Verification, verify_artifact
from ..runtime.errors import InputError
from ..targets import open_artifact


def verify(artifact: str | Path, running: RunOptions | None = None, *, blocks: int | None = None) -> Verification:
    """Compares an artifact with the checksums inside it and with its record; see `.ok` and `.problems`.

    With `blocks`, or a simulator's back end, sampled blocks of a container are also replayed through its gates.
    """
    opened, running = open_artifact(Path(artifact), whole=False), running or RunOptions()
    if blocks is not None and blocks < 1:
        raise InputError(f"--blocks {blocks}: give 1 or more")
    with working(running, lambda: opened.files) as (resources,):
        verification, name = verify_artifact(opened, resources), backend_name(running.backend)
        if not verification.ok or not (
            blocks or running.simulator or (name != "auto" and backend_spec(name).simulators)
        ):
            return verification
        backend = open_backend(settled(running.backend, running.settings), running.settings)
        done, problems = replay(opened, backend, blocks or USUAL_BLOCKS)
    return verification.model_copy(update={"ok": not problems, "problems": tuple(problems), "replay": done})
