"""What each tensor of a checkpoint is. A command opens one Model, and hands it down."""

from functools import cached_property
from typing import TypeVar, cast

from ..runtime.errors import InputError, nearest
from ..sources.checkpoint import Checkpoint
from ..sources.tensor import Tensor
from .bare import BareTensors
from .converted import ConvertedModel
from .description import Description
from .families import FAMILIES, model_type
from .language import LanguageModel
from .parameters import View

DESCRIPTIONS: tuple[type[Description], ...] = (ConvertedModel, LanguageModel, BareTensors)
"""The first that applies to a checkpoint describes its main model."""
Described = TypeVar("Described", bound=Description)


class Model:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.source = checkpoint, checkpoint.source
        self._descriptions: dict[type[Description], Description] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A cluster's worker has no use for the vocabulary."""
        return Model, (self.checkpoint,)

    def described_as(self, kind: type[Described], purpose: str) -> Described:
        """A checkpoint may have several descriptions. `purpose` ends the refusal "the architecture cannot be ..."."""
        if kind not in self._descriptions:
            self._descriptions[kind] = kind.of(self.checkpoint, purpose)
        return cast(Described, self._descriptions[kind])

    @cached_property
    def _main_kind(self) -> type[Description]:
        return next(kind for kind in DESCRIPTIONS if kind.applies_to(self.checkpoint))

    def description(self, purpose: str) -> Description:
        return self.described_as(self._main_kind, purpose)

    def language(self, purpose: str) -> LanguageModel:
        """For work that needs a family."""
        return self.described_as(LanguageModel, purpose)

    @property
    def has_standard_names(self) -> bool:
        return self._main_kind.has_standard_names

    @property
    def runs_in_transformers(self) -> bool:
        return self._main_kind.runs_in_transformers

    @property
    def has_family(self) -> bool:
        """Only a family knows both spellings, and so leads from one to the other."""
        return self.has_standard_names and self.runs_in_transformers

    @property
    def is_language_model(self) -> bool:
        """Whether it is said to be a causal one, of a known family or not."""
        config = self.checkpoint.side_file("config.json")
        classes = str(config.get("architectures"))
        is_causal = model_type(config) in FAMILIES or "ForCausalLM" in classes or "LMHeadModel" in classes
        return is_causal or not self.runs_in_transformers

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.checkpoint.tensors

    @cached_property
    def _views(self) -> dict[str, View]:
        return self._main_kind.views_in(self.checkpoint)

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
