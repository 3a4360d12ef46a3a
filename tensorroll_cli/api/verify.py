"""Whether an artifact is as it was written."""

from pathlib import Path

from ..backends import backend_name, backend_spec, open_backend, settled
from ..backends.protocol import Backend
from ..execution.options import RunOptions, working
from ..execution.replay import NOTHING_TO_REPLAY, USUAL_BLOCKS, replay
from ..execution.verification import Verification, verify_artifact
from ..runtime.errors import InputError
from ..sources.safetensors.file import is_container
from ..targets.artifacts import locate
from ..targets.roll.container import Container


def verify(artifact: str | Path, running: RunOptions | None = None, *, blocks: int | None = None) -> Verification:
    """Compares an artifact with the checksums inside it and with its record; see `.ok` and `.problems`.

    With `blocks`, or a simulator's back end, sampled blocks of a container are also replayed through its gates.
    """
    artifact, running = Path(artifact), running or RunOptions()
    if blocks is not None and blocks < 1:
        raise InputError(f"--blocks {blocks}: give 1 or more")
    with working(running, lambda: locate(artifact).files):
        found, name = verify_artifact(artifact, running.threads), backend_name(running.backend)
        if not found.ok or not (blocks or running.simulator or (name != "auto" and backend_spec(name).simulators)):
            return found
        if not is_container(artifact):
            raise InputError(f"{artifact}: {NOTHING_TO_REPLAY}")
        done, problems = replay(Container(artifact), _open(running), blocks or USUAL_BLOCKS)
    return found.model_copy(update={"ok": not problems, "problems": tuple(problems), "replay": done})


def _open(running: RunOptions) -> Backend:
    return open_backend(settled(running.backend, running.settings), running.settings)
