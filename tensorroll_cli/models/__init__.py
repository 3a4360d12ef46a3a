"""What each tensor of a checkpoint is. A command opens one Model, and hands it down."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from ..runtime.documents import parse
from ..runtime.errors import InputError, nearest
from ..sources.checkpoint import Checkpoint
from ..sources.gguf.checkpoint import GgufCheckpoint
from ..sources.tensor import Tensor
from .converted import parameters_of
from .families import FAMILIES, model_type
from .families.base import Family, Settings
from .language import LanguageModel
from .parameters import EXACT, MATRIX, Parameter, View


class Model:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.source = checkpoint, checkpoint.source
        self._language: LanguageModel | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A cluster's worker has no use for the vocabulary."""
        return Model, (self.checkpoint,)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.checkpoint.tensors

    @property
    def family(self) -> type[Family] | None:
        """For a vision model, that of its text."""
        config = self.checkpoint.side_file("config.json")
        return FAMILIES.get(model_type(config | (text if isinstance(text := config.get("text_config"), dict) else {})))

    @property
    def is_language_model(self) -> bool:
        """Whether its config says that it is a causal one, of a known family or not."""
        classes = str((config := self.checkpoint.side_file("config.json")).get("architectures"))
        return model_type(config) in FAMILIES or "ForCausalLM" in classes or "LMHeadModel" in classes

    @cached_property
    def converted(self) -> list[Parameter] | None:
        """Its parameters, if it comes in the standard spelling already, and so needs no family."""
        return parameters_of(self.checkpoint) if isinstance(self.checkpoint, GgufCheckpoint) else None

    @cached_property
    def _views(self) -> dict[str, View]:
        if self.converted:
            return {one.source.name: one.within for one in self.converted if one.within}
        with suppress(InputError):  # A config that no family takes has no views; `language` says why.
            return self._parsed("read").views(self.tensors)
        return {}

    def tensor(self, name: str) -> Tensor:
        """One of the checkpoint's, or a view."""
        if name in self.tensors:
            return self.tensors[name]
        if name in self._views:
            return self._views[name].tensor
        if not self.source.model:
            raise InputError(f"{name} is a tensor, but the document names no checkpoint; give one with --model")
        _ = self.checkpoint.config  # That it is an adapter, or quantized, is the more useful thing to hear.
        raise InputError(f"{self.source.model} has no tensor {name!r}; {nearest(name, self.tensors)}")

    @property
    def settings(self) -> Settings:
        """What, beside the tensors, decides its outputs, as far as a family of ours can tell."""
        return self.language("measured").settings if self.family else {}

    def parameters(self, purpose: str) -> Sequence[Parameter]:
        """As well as they are known. With a config but no family, any tensor of two axes may be a matrix."""
        if self.converted is not None:
            return self.converted
        if self.family or not self.checkpoint.config:
            return self.language(purpose).parameters
        numeric = [one for one in self.tensors.values() if one.numeric and one.bytes]
        return [
            Parameter(one.name, "", one.shape, MATRIX if len(one.shape) == 2 else EXACT, source=one) for one in numeric
        ]

    def language(self, purpose: str) -> LanguageModel:
        """`purpose` ends the refusal "the architecture cannot be ..."."""
        if self._language is None:
            family = self._parsed(purpose)
            self._language = LanguageModel(self.checkpoint, family, family.views(self.tensors))
        return self._language

    def _parsed(self, purpose: str) -> Family:
        if isinstance(checkpoint := self.checkpoint, GgufCheckpoint):
            raise InputError(f"{checkpoint.path}: a GGUF file cannot be {purpose}; give its safetensors checkpoint")
        if not (config := checkpoint.config):
            _ = self.tensors  # A fault in the weights themselves is the more useful thing to hear.
            raise InputError(f"{checkpoint.folder}: no config.json beside the weights; copy it from the model's source")
        if (name := model_type(config)) not in FAMILIES:
            raise InputError(
                f"{self.source.model}: the architecture {name!r} cannot be {purpose}, which needs a causal "
                f"language model of these families: {', '.join(FAMILIES)}"
            )
        return parse(FAMILIES[name], config, checkpoint.folder / "config.json")
