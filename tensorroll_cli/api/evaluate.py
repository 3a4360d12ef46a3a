"""How close artifacts stay to their source."""

from collections.abc import Sequence
from pathlib import Path

from ..calibration import require_extra
from ..calibration.scores import Evaluation
from ..execution.options import RunOptions
from ..execution.reading import RestoredWeights
from ..execution.verification import refuse_damaged
from ..runtime.errors import InputError
from ..targets import open_artifact
from .inputs import AnyModel, backend_to_measure, open_model


def evaluate(
    artifacts: Sequence[str | Path],
    against: AnyModel,
    text: str | Path | None = None,
    revision: str | None = None,
    running: RunOptions | None = None,
) -> Evaluation:
    """KL divergence, top-token agreement and perplexity of artifacts against the checkpoint they were made from."""
    require_extra()
    if not artifacts or isinstance(artifacts, str):
        raise InputError("give a list of one or more artifacts to evaluate")
    language = open_model(against, revision=revision).language("evaluated")
    running, restored = running or RunOptions(), []
    resources, backend = running.resources(), backend_to_measure(running).opened
    for artifact in map(open_artifact, map(Path, artifacts)):
        if artifact.only_ours:
            refuse_damaged(artifact, resources)
        restored.append(RestoredWeights(artifact, language, backend))
    from ..calibration.evaluation import compare_all

    return compare_all(restored, language, Path(text) if text else None, resources)
