"""From a checkpoint to a folder that is ready to upload."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backends.lazy import LazyBackend
from ..backends.protocol import Settings
from ..calibration import require_extra
from ..calibration.llama_perplexity import require_program
from ..execution.options import RunOptions
from ..execution.reading import RestoredWeights
from ..models import Model
from ..planning.budget import Budget
from ..planning.request import PlanOptions
from ..publishing.folder import ReleaseFolder, work_folder
from ..publishing.ledger import File, Release, Row, Scoring
from ..publishing.naming import ladder_of, stem_of
from ..publishing.recipe import Recipe, sha256_of
from ..runtime.errors import InputError
from ..runtime.files import check_place, locked
from ..runtime.observer import note, warn
from ..targets import open_artifact, target_for, usual_target
from ..targets.artifact import AGAINST
from .calibrate import Texts, text_paths
from .evaluate import scored
from .inputs import AnyModel, open_model
from .quantize import quantize_to

_HUB_FILE_LIMIT = "50GB"


def release(
    model: AnyModel,
    output: str | Path,
    budgets: Budget | Sequence[Budget] = (),
    options: PlanOptions | None = None,
    running: RunOptions | None = None,
    *,
    compare: Sequence[str | Path] = (),
    text: Texts = None,
    tokens: int | None = None,
) -> Release:
    """Calibrates, writes and measures each size, and describes them in a model card. It uploads nothing.

    Without budgets, it makes the sizes that people download. What the folder already has is not made again.
    """
    options, running, output = options or PlanOptions(), running or RunOptions(), Path(output)
    model = open_model(model, revision=options.revision, lora=options.lora)
    _check(model, output)
    kind = target_for(Path(), options.target) if options.target else usual_target(model)
    options = replace(options, target=kind.name)
    recipe, others = Recipe(model, options, text_paths(text), tokens), _others(compare, model)
    if kind.customs.splits and options.split_size is None:
        options = replace(options, split_size=_HUB_FILE_LIMIT)
    options.for_target(kind.name)
    usual: list[dict[str, Any]] = [{name: value} for name, value in kind.customs.ladder]
    budgets = [budgets] if isinstance(budgets, Budget) else budgets
    ladder = ladder_of(budgets or [Budget(**one) for one in usual])
    if len(ladder) > 1 and any(one.startswith("general.file_type") for one in map(str.strip, options.metadata)):
        raise InputError("--metadata general.file_type would give every size one label; leave it out")
    calibrated = model.converted is None and not options.guide_files.paths
    if model.converted is not None and not options.guide_files.paths:
        warn("a GGUF file cannot be calibrated; release its checkpoint, or give --stats or --imatrix, for better files")

    weights = sum(math.prod(one.shape) for one in model.parameters("released") if not one.twin)
    stem, digests = stem_of(recipe.title, weights), recipe.digests(running.resources())
    fresh = Release(model=recipe.title, stem=stem, target=kind.name, recipe=digests)
    with locked(work_folder(output) / "lock", output):
        folder = ReleaseFolder(output, fresh)
        for ending in ladder:
            folder.take_in(ending)
        folder.drop_deleted()
        only_comparing = others and not budgets and folder.finished
        if left := folder.lacking({} if only_comparing else ladder):
            outputs, stats = list(map(folder.staged, left)), folder.work / "model.stats"
            quantize_to(model, outputs, list(left.values()), options, running, calibrated, text, tokens, stats)
            for ending in left:
                folder.take_in(ending)
        elif not only_comparing:
            note(f"{output} already has every size")
        folder.clear_staged()
        _score(folder, others, model, running, options.converter)
        folder.describe(recipe)
    return folder.release


def _check(model: Model, output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"{output}: a release is a folder, and this is a file; name another output")
    if output.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError(f"{output}: a release is a folder of files; name a folder, or use `quantize` for one file")
    check_place(output.resolve(), model.checkpoint.files())
    if not (model.is_language_model or model.converted):
        _ = model.checkpoint.config, model.tensors  # A fault in the checkpoint is the more useful thing to hear.
        raise InputError(
            f"{model.source.model}: a release measures a causal language model, and this is none; use `quantize`"
        )
    require_extra() if model.converted is None else require_program()


def _others(paths: Sequence[str | Path], model: Model) -> dict[Path, Row]:
    """Opened before the long work, so that a wrong file costs nothing."""
    rows = {}
    for artifact in map(open_artifact, map(Path, paths)):
        try:
            if model.family:
                RestoredWeights(artifact, model, LazyBackend("cpu", Settings()).opened)
        except InputError as error:
            raise InputError(str(error).replace(AGAINST, "give --compare a file of this model")) from error
        name = artifact.path.absolute().name
        files = (
            File(path=f"part{at}", bytes=one.stat().st_size, sha256=sha256_of(one))
            for at, one in enumerate(artifact.files)
        )
        known = {"name": name.encode(errors="replace").decode(), "label": artifact.label, "bytes": artifact.bytes}
        rows[artifact.path] = Row.model_validate(known | {"files": tuple(files), "overhead": artifact.overhead(None)})
    if len({row.name for row in rows.values()}) < len(rows):
        raise InputError("--compare: two of the files have one name, which is all that the card shows; rename one")
    return rows


def _score(
    folder: ReleaseFolder, others: dict[Path, Row], model: Model, running: RunOptions, converter: str | Path | None
) -> None:
    """Those that have no score yet, all against one run of the source."""
    known = {(row.name, row.files) for row in folder.release.rows if row.score and not row.budget}
    left = {folder.path / row.name: row for row in folder.release.own if not row.score}
    if not (left := left | {path: row for path, row in others.items() if (row.name, row.files) not in known}):
        return
    found, release = scored(list(left), model, None, running, converter, folder.work), folder.release
    scoring = Scoring.model_validate(found.model_dump(include=set(Scoring.model_fields)))
    if release.scoring not in (None, scoring):
        note("the earlier files were measured on another text, so they are measured again")
        release = release.model_copy(
            update={"rows": tuple(row.model_copy(update={"score": None}) for row in release.own)}
        )
    rows = (
        row.model_copy(update={"score": score.model_copy(update={"path": row.name})})
        for row, score in zip(left.values(), found.artifacts, strict=True)
    )
    folder.save(release.with_rows(*rows).model_copy(update={"scoring": scoring}))
    _score(folder, others, model, running, converter)
