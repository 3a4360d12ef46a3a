"""From a checkpoint to a folder that is ready to upload."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..calibration import require_extra
from ..calibration.llama_perplexity import require_program
from ..calibration.scores import Scorer
from ..execution.options import RunOptions
from ..models import Model
from ..planning.budget import Budget
from ..planning.request import PlanOptions
from ..publishing.folder import ReleaseFolder
from ..publishing.ledger import File, Release, Row, Scoring
from ..publishing.naming import ladder_of, stem_of
from ..publishing.recipe import Recipe
from ..runtime.claims import check_place
from ..runtime.errors import InputError
from ..runtime.files import sha256_of
from ..runtime.needs import Needs
from ..runtime.observer import note, warn
from ..runtime.text import without_surrogates
from ..targets import open_artifact
from ..targets.artifact import OtherModelError
from ..targets.target import Target
from .calibrate import Texts, text_paths
from .evaluate import scorer_for
from .inputs import AnyModel, open_model
from .planning import target_kind
from .quantize import Quantization, calibration_asked, claimed_outputs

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
    budgets = [budgets] if isinstance(budgets, Budget) else budgets
    model = open_model(model, revision=options.revision, lora=options.lora)
    _check(model, output)
    kind = target_kind(model, options)
    options = replace(options, target=kind.name)
    recipe = Recipe(model, options, text_paths(text), tokens)
    licences = recipe.licences()
    if kind.publishing.splits and options.split_size is None:
        options = replace(options, split_size=_HUB_FILE_LIMIT)
    options.for_target(kind)  # Refuses flags that the target has no use for.
    ladder = ladder_of(budgets or _usual_budgets(kind))
    if len(ladder) > 1 and any(setting.startswith("general.file_type") for setting in map(str.strip, options.metadata)):
        raise InputError("--metadata general.file_type would give every size one label; leave it out")
    calibration_options = calibration_asked(options, _calibrates(model, options), text, tokens)
    parameters = model.description("released").parameters
    weights = sum(math.prod(parameter.shape) for parameter in parameters if not parameter.twin)
    resources = running.resources()

    with ReleaseFolder(output, running.force) as folder, ExitStack() as stack:
        is_gguf = kind.reader.runs_in_llama_cpp
        scorer = stack.enter_context(scorer_for(model, is_gguf, None, running, resources, options.converter))
        compared_rows = _rows_to_compare(compare, scorer)
        only_comparing = compared_rows and not budgets and folder.finished
        wanted = {} if only_comparing else ladder

        def job_for(sizes: dict[str, Budget]) -> Quantization:
            job = Quantization(model, list(sizes.values()), options, running, resources, calibration_options)
            return stack.enter_context(job)

        # Memory and disk are checked before any weight is read, and so only for the sizes whose files are absent.
        absent = folder.absent(wanted)
        job = job_for(absent) if absent else None
        job_needs = job.needs(already_calibrated=folder.has_statistics) if job else Needs()
        needs = job_needs.then(scorer.needs)
        needs.check_memory(resources.memory, on_a_cluster=bool(running.cluster))
        needs.check_disk(output, folder.unfinished_work)

        # The weights' digests may now show that the files that are there were made from another model.
        stem, digests = stem_of(recipe.title, weights), recipe.digests(resources)
        folder.begin(Release(model=recipe.title, stem=stem, target=kind.name, recipe=digests), ladder, licences)
        to_make = folder.lacking(wanted)
        if to_make:
            if job is None or to_make != absent:
                job = job_for(to_make)
            staged_paths = list(map(folder.staged, to_make))
            job.write(claimed_outputs(staged_paths, model, options, calibration_options, force=True), folder.statistics)
            for ending in to_make:
                folder.take_in(ending)
        elif not only_comparing:
            note(f"{output} already has every size")
        folder.clear_staged()
        _score_unscored(folder, compared_rows, scorer)
        stack.close()
        folder.describe(recipe)
    return folder.release


def _usual_budgets(kind: type[Target]) -> list[Budget]:
    """The sizes that people download."""
    arguments: list[dict[str, Any]] = [{name: value} for name, value in kind.publishing.ladder]
    return [Budget(**argument) for argument in arguments]


def _calibrates(model: Model, options: PlanOptions) -> bool:
    """A release does, unless it is given statistics or cannot run the model."""
    if options.statistics_files.paths:
        return False
    if not model.runs_in_transformers:
        warn("a GGUF file cannot be calibrated; release its checkpoint, or give --stats or --imatrix, for better files")
    return model.runs_in_transformers


def _check(model: Model, output: Path) -> None:
    """That the output can be a release's folder, and that the model can be scored here."""
    if output.exists() and not output.is_dir():
        raise InputError(f"{output}: a release is a folder, and this is a file; name another output")
    if output.suffix.lower() in (".gguf", ".safetensors"):
        raise InputError(f"{output}: a release is a folder of files; name a folder, or use `quantize` for one file")
    check_place(output.resolve(), model.checkpoint.files())
    if not model.is_language_model:
        _ = model.checkpoint.config, model.tensors  # A fault in the checkpoint is the more useful thing to hear.
        raise InputError(
            f"{model.source.model}: a release measures a causal language model, and this is none; use `quantize`"
        )
    if model.runs_in_transformers:
        require_extra()
    else:
        require_program()


def _rows_to_compare(paths: Sequence[str | Path], scorer: Scorer) -> dict[Path, Row]:
    """The card's rows for --compare, without scores. They are made first, so that a wrong file costs nothing."""
    rows = {}
    for artifact in map(open_artifact, map(Path, paths)):
        try:
            scorer.check(artifact)
        except OtherModelError as error:
            raise InputError(f"{error.cause}; give --compare a file of this model") from error
        name = artifact.path.absolute().name
        files = (
            File(path=f"part{number}", bytes=file.stat().st_size, sha256=sha256_of(file))
            for number, file in enumerate(artifact.files)
        )
        fields = {"name": without_surrogates(name), "label": artifact.label, "bytes": artifact.bytes}
        rows[artifact.path] = Row.model_validate(fields | {"files": tuple(files), "overhead": artifact.overhead(None)})
    if len({row.name for row in rows.values()}) < len(rows):
        raise InputError("--compare: two of the files have one name, which is all that the card shows; rename one")
    return rows


def _score_unscored(folder: ReleaseFolder, compared_rows: dict[Path, Row], scorer: Scorer) -> None:
    """Each score is entered in the ledger at once, so that a stopped run loses at most one."""
    while True:
        release = folder.release
        scored = {(row.name, row.files) for row in release.rows if row.score and not row.budget}
        unscored = [(folder.path / row.name, row) for row in release.own_rows if not row.score]
        unscored += [(path, row) for path, row in compared_rows.items() if (row.name, row.files) not in scored]
        if not unscored:
            return
        path, row = unscored[0]
        evaluation = scorer.score(open_artifact(path), folder.work)
        scoring = Scoring.model_validate(evaluation.model_dump(include=set(Scoring.model_fields)))
        if release.scoring not in (None, scoring):
            note("the earlier files were measured on another text, so they are measured again")
            rows = tuple(earlier.model_copy(update={"score": None}) for earlier in release.own_rows)
            release = release.model_copy(update={"rows": rows})
        score = evaluation.artifacts[0].model_copy(update={"path": row.name})
        release = release.with_rows(row.model_copy(update={"score": score}))
        folder.save(release.model_copy(update={"scoring": scoring}))
