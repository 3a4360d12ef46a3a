"""How close artifacts stay to their source."""

from collections.abc import Sequence
from pathlib import Path

from ..calibration import require_extra
from ..calibration.scores import Evaluation
from ..execution.options import RunOptions
from ..execution.verification import refuse_damaged
from ..formats.forms.encoder import FormEncoder
from ..runtime import memory
from ..runtime.errors import InputError
from ..targets import COMPRESSED
from ..targets.artifacts import locate
from ..targets.compressed_tensors.folder import FolderWeights
from ..targets.roll.container import Container, RollWeights
from .calibrate import language_model
from .inputs import Model, backend_to_measure, open_checkpoint


def evaluate(
    artifacts: Sequence[str | Path],
    against: Model,
    text: str | Path | None = None,
    revision: str | None = None,
    running: RunOptions | None = None,
) -> Evaluation:
    """KL divergence, top-token agreement and perplexity of artifacts against the checkpoint they were made from."""
    require_extra()
    from ..targets.gguf.weights import GgufWeights

    if not artifacts or isinstance(artifacts, str):
        raise InputError("give a list of one or more artifacts to evaluate")
    running, checkpoint = running or RunOptions(), open_checkpoint(against, revision=revision)
    opened, backend = language_model(checkpoint), backend_to_measure(running).opened

    def weights_of(path: Path) -> GgufWeights | RollWeights | FolderWeights:
        if (found := locate(path).whole()).target == COMPRESSED:
            return FolderWeights(found.path, opened.parameters)
        if found.target == "gguf":
            return GgufWeights(path, opened.parameters, backend.decode)
        refuse_damaged(path, running.threads)
        return RollWeights(Container(path), list(opened.parameters), FormEncoder(backend))

    with memory.capped(running.memory_bytes):
        weights = [weights_of(Path(path)) for path in artifacts]
        from ..calibration.evaluation import compare_all

        return compare_all(weights, checkpoint, opened, Path(text) if text else None, running.threads)
