"""What a family may say about mlx-lm's class for it. The defaults suit a class that follows transformers'."""

from typing import Any, ClassVar

from ...sources.tensor import Tensor
from ..parameters import Part

Config = dict[str, Any]
"""Keys of config.json."""


class MlxTraits:
    mlx_model_type: ClassVar[str | None] = None
    """The `model_type` under which mlx-lm has it, if that is not transformers'."""
    mlx_wraps: ClassVar[bool] = False
    """Whether mlx-lm has it only as the text of a vision model: under `text_config` and `language_model.`."""
    mlx_ties: ClassVar[bool] = True
    """Whether mlx-lm can use the embedding as its head."""
    mlx_head_refusal: ClassVar[str | None] = None
    """Why it can have no other head than the embedding."""
    mlx_nulls: ClassVar[tuple[str, ...]] = ()
    """Keys that are written even when they are null, as mlx-lm has another default for them."""
    mlx_verbatim: ClassVar[tuple[str, ...]] = ()
    """Keys that are written as the source spells them, so that a whole number does not become a float."""

    def mlx_refusal(self) -> str | None:
        """Why mlx-lm would not load it, or would compute something else from the first tokens on."""
        return None

    def mlx_warning(self) -> str | None:
        """What a user should know of its folder."""
        return None

    def mlx_config(self) -> Config:
        """What config.json needs beside the family's own numbers and strings, or in their place."""
        return {}

    def mlx_name(self, name: str) -> str:
        """From a part's name. A layer's experts get the same one, and so become a stack."""
        return name

    def mlx_keeps_whole(self, part: Part) -> bool:
        """For a part that was saved within another tensor: whether mlx-lm wants that tensor instead."""
        return False

    @classmethod
    def is_in_mlx_layout(cls, tensor: Tensor) -> bool:
        """Whether mlx-lm has rearranged it, in a way that only this family shows."""
        return False
