"""A roll container as a model that runs, with its tokenizer."""

from pathlib import Path
from typing import Any

from ..calibration import require_extra
from ..execution.verification import refuse_damaged
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..runtime.memory import return_freed_memory
from ..sources.side_files import cleaned
from ..targets import open_artifact
from ..targets.artifact import Artifact
from .load import LazyTensors


def load_model(container: str | Path, device: Any = "cpu", config: Any = None) -> Any:
    """The transformers model that the container's config names, in F32. On the processor its weights stay packed.

    On any other device they are decoded. `config` is a config of transformers, a config.json or its folder, and takes
    the place of the one that the container carries.
    """
    require_extra()
    from ..inference.model import device_named, model_of
    from ..inference.settings import configs_of
    from ..inference.tensors import state_of

    opened = _opened(container)
    place = device_named(device)
    settings, generation = configs_of(opened.path, _carried_files(opened), config)
    refuse_damaged(opened, Resources())
    state = state_of(opened.restorables(), LazyTensors(opened))
    model = model_of(opened.path, settings, generation, state, place)
    del state  # It holds what the model has copied or has no use for.
    return_freed_memory()
    return model


def load_tokenizer(container: str | Path) -> Any:
    """The tokenizer that the container carries; or its processor, for a model that takes sound or images."""
    return carried_tokenizer(container, text_only=False)


def carried_tokenizer(container: str | Path, text_only: bool) -> Any:
    """A processor may need libraries for sound or images, which text alone does not."""
    require_extra()
    from ..inference.settings import tokenizer_of

    opened = _opened(container)
    return tokenizer_of(opened.path, _carried_files(opened), text_only)


def _opened(container: str | Path) -> Artifact:
    opened = open_artifact(Path(container).absolute())
    if not opened.target.holds_trees:
        raise InputError(
            f"{container}: it is no roll container; make one with `tensorroll quantize ... -o OUT.safetensors`"
        )
    refuse_damaged(opened, Resources(), header_only=True)
    return opened


def _carried_files(opened: Artifact) -> dict[str, bytes]:
    checked = LazyTensors(opened)
    return {name: cleaned(name, checked.file(name)) for name in opened.carried}
