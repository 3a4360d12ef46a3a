"""What may be tried on a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ...formats import FORMATS, format_named
from ...formats.codebook import CodebookFormat, trellis_formats
from ...formats.kernels import RUN
from ...formats.protocol import Format, RowFormat
from ...runtime.errors import InputError, some
from ...runtime.observer import warn
from ...sources.tensor import Tensor
from ...targets.substitutes import nearest_block_format
from ..request import Setting, TreeOptions, settings_among

_USUAL = ("CB2:tensor", "CB4:tensor", "Q8_0", "F16", "BF16")
"""Beside the trellis: for values that take few levels, and for budgets above its 8 bits."""


@dataclass(frozen=True)
class Search:
    formats: tuple[Format, ...]
    """The trellis codes among them go with a rotation."""
    free: bool
    """Whether it may also use formats of its own choosing, for factors and outliers, or keep the source."""
    depth: int
    axis: int | None
    rank: int | None
    quantum_policy: str
    shots: int | None
    seed: int
    halves_asked: bool
    """Whether the depth or the axis was given."""
    without: frozenset[str] = frozenset()
    """Decisions, `SPLIT`, `balance` or `haar`."""
    why: str | None = None
    """Set where a rule has decided."""

    @classmethod
    def of(cls, options: TreeOptions, without: frozenset[str]) -> Self:
        names = [name.strip() for name in options.format_names]
        formats = [
            format
            for name in names or ("TCQ", *_USUAL)
            for format in (trellis_formats() if name.upper() == "TCQ" else [format_named(name)])
        ]
        depth, policy = 1 if options.depth is None else options.depth, options.quantum_policy or "auto"
        if policy == "force":
            without |= {"PRESERVE", "FACTORIZE", "PRUNED", "ROUTED", "RECONSTRUCTED", "haar"}
        asked = options.axis, options.rank, policy, options.shots, options.seed or 0
        return cls(tuple(formats), not names, depth, *asked, (options.depth, options.axis) != (None, None), without)

    def only(self, format: Format, why: str) -> Self:
        return replace(
            self, formats=(format,), free=False, depth=0, without=self.without | {"PRUNED", "ROUTED"}, why=why
        )

    def within_reach(self, name: str, largest: float) -> Self:
        """Without GGUF formats whose scales would overflow. A rotation can gather a block into one value."""
        largest *= RUN**0.5 if self.quantum_policy == "force" else 1
        formats = [format for format in self.formats if isinstance(format, CodebookFormat) or largest <= format.largest]
        wanted = self.formats[0]
        if not formats and isinstance(wanted, RowFormat):
            formats = [nearest_block_format(wanted, RUN, largest)]
            warn(f"{name}: {formats[0].name} instead of {wanted.name}: {wanted.refusal(RUN, largest)}")
        return replace(self, formats=tuple(formats))


def settings_for(options: TreeOptions, tensors: Sequence[Tensor]) -> list[Setting[Format]]:
    names = {tensor.name: [tensor.name] for tensor in tensors if tensor.numeric and tensor.dtype in FORMATS}
    settings = settings_among(options.set, format_named, names)
    for setting in settings:
        if not setting.tensors:
            raise InputError(
                f"--set '{setting.pattern}' matches no tensor of floats; their names are like {some(names)}"
            )
    return settings
