"""What a language model is for: writing text, embedding it, or a task with a head of its own."""

import re
from dataclasses import dataclass

from pydantic import NonNegativeInt, RootModel

from ..runtime.documents import ExternalDocument, is_present, load_json, parse, read_text
from ..runtime.errors import InputError
from .checkpoint import Checkpoint
from .side_files import names_in

CLASSIFICATION = "SequenceClassification"
_WRITING = ("CausalLM", "ConditionalGeneration", "ImageTextToText", "MultimodalLM")
_POOLING_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


class _Config(ExternalDocument):
    architectures: str | tuple[str, ...] | None = None
    is_causal: bool | None = None
    id2label: dict[NonNegativeInt, str | int] | None = None
    problem_type: str | None = None


class _Module(ExternalDocument):
    type: str


@dataclass(frozen=True)
class Purpose:
    causal: bool
    task: str | None
    """As it ends the name of its class, unless that writes text."""
    labels: dict[int, str]
    problem_type: str | None
    pooling: tuple[str, ...]
    """How sentence-transformers makes one vector of a text's, by its names."""
    pools_prompt: bool
    after_pooling: tuple[str, ...]
    """The modules that then change that vector, other than by normalizing it."""

    @property
    def generates(self) -> bool:
        return self.causal and not (self.task or self.pooling)


def purpose_of(checkpoint: Checkpoint) -> Purpose:
    config = parse(_Config, checkpoint.config, checkpoint.folder / "config.json")
    task = re.search(r"For([A-Z]\w+)", str(config.architectures))
    folders = [
        name.partition("/")[0] for name in names_in(checkpoint.folder) if re.fullmatch(r"\d+_\w+/config\.json", name)
    ]
    modules = _modules(checkpoint) or [folder.partition("_")[2] for folder in folders]
    pooling = {}
    if "Pooling" in modules:
        folder = next((name for name in folders if name.endswith("_Pooling")), None)
        if not folder:
            raise InputError(
                f"{checkpoint.folder}: modules.json calls for 1_Pooling/config.json; copy it from the model's source"
            )
        pooling = checkpoint.side_file(f"{folder}/config.json")
    return Purpose(
        causal=config.is_causal is not False,
        task=task[1] if task and not task[1].startswith(_WRITING) else None,
        labels={id: str(label) for id, label in (config.id2label or {}).items()},
        problem_type=config.problem_type,
        pooling=_modes(pooling) if "Pooling" in modules else (),
        pools_prompt=pooling.get("include_prompt") is not False,
        after_pooling=tuple(name for name in modules if name not in ("Transformer", "Pooling", "Normalize", "Dropout")),
    )


def _modules(checkpoint: Checkpoint) -> list[str]:
    path = checkpoint.folder / "modules.json"
    if not is_present(path):
        return []
    try:
        listed = load_json(read_text(path), path)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    return [module.type.rpartition(".")[2] for module in parse(RootModel[list[_Module]], listed, path).root]


def _modes(settings: dict[str, object]) -> tuple[str, ...]:
    """Newer files name them, and older ones have a flag for each."""
    if named := settings.get("pooling_mode"):
        return tuple(map(str, named if isinstance(named, list) else [named]))
    flagged = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if on and key.startswith("pooling_mode_")
    ]
    return tuple(_POOLING_NAMES.get(name, name) for name in flagged) or ("mean",)
