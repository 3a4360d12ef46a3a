"""What all ops have."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import JsonValue

from ...models import Model
from ...runtime.documents import Document
from ..values import ValueType


class NoParams(Document):
    pass


class BaseOp(Document):
    input_counts: ClassVar[tuple[int, ...]] = (1,)
    """Empty for one or more."""
    by_rows: ClassVar[bool] = True
    """Whether a window of its rows can be made without making them all."""
    takes_forms: ClassVar[bool] = False
    """Whether it takes a value that is in a form as it is. For other ops, that is reconstructed first."""

    op: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str]
    meta: dict[str, JsonValue] = {}

    @abstractmethod
    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        """Raises InputError with the rule that is broken."""
