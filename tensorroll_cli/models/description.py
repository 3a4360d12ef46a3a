"""What is known of a model in a checkpoint: which tensor does what, and what else decides its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from ..sources.checkpoint import Checkpoint
from .families.base import Settings
from .parameters import Parameter, View


class Description(ABC):
    has_standard_names: ClassVar[bool]
    """Whether the standard spelling of its tensors is known, which GGUF files and importance matrices use."""
    runs_in_transformers: ClassVar[bool]
    """Whether its tensors are spelt as transformers loads them, so that it can be calibrated."""

    parameters: Sequence[Parameter]

    @classmethod
    @abstractmethod
    def applies_to(cls, checkpoint: Checkpoint) -> bool:
        """By its config alone, so that asking costs no download."""

    @classmethod
    @abstractmethod
    def of(cls, checkpoint: Checkpoint, purpose: str) -> Self:
        """`purpose` ends the refusal "the architecture cannot be ..."."""

    @classmethod
    def views_in(cls, checkpoint: Checkpoint) -> dict[str, View]:
        """The tensors that lie within others. It refuses nothing, as a container takes any checkpoint."""
        return {}

    @property
    def settings(self) -> Settings:
        """What, beside the tensors, decides its outputs, as far as that is known."""
        return {}
