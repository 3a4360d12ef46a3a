"""Where weights come from: tensors in windows, with the config and the tokenizer beside them."""

from pathlib import Path

from ..runtime.errors import InputError
from .adapter.checkpoint import AdaptedCheckpoint
from .adapter.config import CONFIG, MLX_WEIGHTS, WEIGHTS, read_config
from .checkpoint import Checkpoint
from .gguf.checkpoint import GgufCheckpoint
from .location import Location, Source, locate
from .safetensors.checkpoint import SafetensorsCheckpoint

SOURCES: list[type[Checkpoint]] = [SafetensorsCheckpoint, GgufCheckpoint]
"""The first that claims a path reads it. What none claims goes to the first, which says what is wrong."""


def open_checkpoint(model: str | Path, revision: str | None = None, lora: str | Path | None = None) -> Checkpoint:
    """An adapter alone stands for its base with it merged in."""
    location = locate(str(model), revision)
    if lora is not None:
        return _adapted(location, locate(str(lora), None))
    return _adapted(None, location) if _is_adapter(location) else _plain(location)


def open_as_saved(model: str) -> Checkpoint:
    """Merges nothing: an adapter is opened as its own tensors."""
    return _plain(locate(model, None))


def reopen(source: Source, model: str | Path | None = None) -> Checkpoint:
    """Opens the checkpoint that a document names. `model` is the new place of it, or of its adapter."""
    if source.adapter and not (_is_there(source) or _is_there(source.adapter)):
        raise InputError(
            f"{source.model} and its adapter {source.adapter.model} are no longer there, and --model names only one; "
            "correct them under `source` in the document"
        )
    given = None if model is None else locate(str(model), None)
    if given and _is_adapter(given):
        return _adapted(_located(source) if source.adapter and _is_there(source) else None, given)
    base = given or _located(source)
    return _adapted(base, _located(source.adapter)) if source.adapter else _plain(base)


def _is_there(source: Source) -> bool:
    return bool(source.hub_revision) or Path(source.model).exists()


def _located(source: Source) -> Location:
    if not _is_there(source):
        raise InputError(f"{source.model}: the checkpoint is no longer there; give its new place with --model")
    return locate(source.model, source.hub_revision)


def _is_adapter(location: Location) -> bool:
    """A merged model's folder may keep the adapter's config, and an adapter's may have its base's."""
    if not (location.folder / CONFIG).exists():
        return False
    if location.file:
        return location.file.name in (WEIGHTS, MLX_WEIGHTS, CONFIG)
    weights = {path.name for path in location.folder.glob("*.safetensors*")}
    of_adapters = all(name.endswith((WEIGHTS, MLX_WEIGHTS)) for name in weights)  # mlx-lm numbers its checkpoints.
    return bool(weights and of_adapters) or not (location.folder / "config.json").exists()


def _plain(location: Location) -> Checkpoint:
    return next((source for source in SOURCES if source.claims(location)), SOURCES[0])(location)


def _adapted(location: Location | None, adapter: Location) -> Checkpoint:
    name = adapter.source.model
    config = read_config(adapter.folder, name)
    try:
        location = location or locate(config.base_model_name_or_path or "", config.revision)
    except InputError as error:
        cause = f". The cause: {error}" if config.base_model_name_or_path else ""
        raise InputError(
            f"{name} is a LoRA adapter for {config.base_model_name_or_path or 'a model that it does not name'}, "
            f"which cannot be opened; give the base as MODEL, with --lora {name}{cause}"
        ) from error
    if _is_adapter(location):
        raise InputError(f"{location.source.model} is an adapter itself; only one is merged, so give a full model")
    base = _plain(location)
    if isinstance(base, GgufCheckpoint):
        raise InputError(f"{base.source.model}: an adapter is not merged into a GGUF file; give its checkpoint")
    return AdaptedCheckpoint(base, adapter, config)
