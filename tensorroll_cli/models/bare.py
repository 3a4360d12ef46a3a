"""A checkpoint of no family that we know."""

from typing import NoReturn, Self

from ..runtime.errors import InputError
from ..sources.checkpoint import Checkpoint
from .description import Description
from .parameters import EXACT, MATRIX, Parameter


class BareTensors(Description):
    """Any tensor of two axes may be a matrix."""

    has_standard_names, runs_in_transformers = False, True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.parameters = [
            Parameter(tensor.name, "", tensor.shape, MATRIX if len(tensor.shape) == 2 else EXACT, source=tensor)
            for tensor in checkpoint.tensors.values()
            if tensor.numeric and tensor.bytes
        ]

    @classmethod
    def applies_to(cls, checkpoint: Checkpoint) -> bool:
        return True

    @classmethod
    def of(cls, checkpoint: Checkpoint, purpose: str) -> Self:
        if not checkpoint.config:
            refuse_missing_config(checkpoint)
        return cls(checkpoint)


def refuse_missing_config(checkpoint: Checkpoint) -> NoReturn:
    _ = checkpoint.tensors  # A fault in the weights themselves is the more useful thing to hear.
    raise InputError(f"{checkpoint.folder}: no config.json beside the weights; copy it from the model's source")
