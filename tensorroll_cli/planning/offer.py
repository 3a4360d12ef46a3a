"""What each tensor may become under one budget, with the model padded in one way or not at all."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NoReturn

from ..formats.protocol import RowFormat
from ..models.parameters import EMBEDDING, Parameter
from ..runtime.sizes import rounded, show_size
from ..sources.scan import Scan
from ..targets.target import Candidates, FlatTarget
from .budget import Budget
from .candidates import Rules
from .losses import Losses
from .policy import is_slow, needs_statistics
from .protocol import Solution
from .solver import Cost


def is_copy_of_twin(parameter: Parameter, scans: Mapping[str, Scan]) -> bool:
    twin = scans.get(parameter.twin or "")
    return twin is not None and twin.chunks == scans[parameter.source.name].chunks


class Offer:
    def __init__(self, target: FlatTarget, rules: Rules, scans: Mapping[str, Scan], budget: Budget) -> None:
        self.target, self.budget, self._formats_are_named = target, budget, rules.names_formats
        self.merged = [parameter for parameter in target.parameters if is_copy_of_twin(parameter, scans)]
        self.kept = [parameter for parameter in target.parameters if not is_copy_of_twin(parameter, scans)]
        groups = defaultdict(list)
        for place, parameter in enumerate(self.kept):
            groups[target.together(parameter) or place].append(parameter)
        self.groups = list(groups.values())
        """The parameters in a group must share a format."""
        self.weights = sum(math.prod(parameter.shape) for parameter in self.kept)
        self.limit = budget.limit(self.weights)
        self.allowed: dict[str, Candidates] = {}
        for group in self.groups:
            names = [parameter.source.name for parameter in group]
            copies = [copy.source.name for copy in self.merged if copy.twin in names]
            largest = max(scans[name].largest for name in names)
            self.allowed |= dict.fromkeys(names, rules.candidates(group, names + copies, largest, budget))
        self.fixed_bytes = target.fixed_bytes(self.kept, self.limit)

    def formats(self, parameter: Parameter) -> list[RowFormat]:
        """Narrowest first."""
        known = self.target.formats(parameter)
        return [known[name] for name in self.allowed[parameter.source.name].formats]

    def bytes_of(self, parameter: Parameter, format: RowFormat) -> int:
        size = format.bytes_of(parameter.stored_shape) if parameter.source.numeric else parameter.source.bytes
        return rounded(size, self.target.alignment)

    @cached_property
    def _least_sizes(self) -> list[int]:
        return [self.bytes_of(parameter, self.formats(parameter)[0]) for parameter in self.kept]

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + sum(self._least_sizes)

    @property
    def fits(self) -> bool:
        return self.limit is None or self.least_bytes <= self.limit

    @property
    def substitutions(self) -> int:
        """How many tensors cannot have the format that was asked for."""
        return sum(bool(candidates.instead_of) for candidates in self.allowed.values())

    def refuse(self) -> NoReturn:
        cause = ""
        for parameter, size in zip(self.kept, self._least_sizes, strict=True):
            if parameter.role == EMBEDDING and all(
                format.bits >= 8 for format in self.target.formats(parameter).values()
            ):
                cause += f", with {show_size(size)} of embedding, which cannot be packed"
        if self.target.narrower and not self._formats_are_named:
            cause += f" ({self.target.narrower})"
        # Larger files have longer headers.
        least = sum(self._least_sizes) + self.target.fixed_bytes(self.kept, 2 * self.least_bytes)
        raise self.budget.refusal(least, self.weights, cause)

    def _narrow_to(self, parameter: Parameter, formats: Sequence[RowFormat]) -> None:
        name = parameter.source.name
        self.allowed[name] = self.allowed[name]._replace(formats=[format.name for format in formats])

    def _holds(self, bits: float) -> bool:
        """Whether the budget lets every tensor have `bits` a weight, or its narrowest format if that has more."""
        sizes = (bits * math.prod(parameter.stored_shape) / 8 for parameter in self.kept)
        return self.limit is not None and sum(map(max, self._least_sizes, sizes)) <= self.limit - self.fixed_bytes

    def drop_slow_formats(self, reach: float) -> None:
        """Those that are more than `reach` bits narrower than the budget lets every tensor be."""
        slow_widths = {format.bits for group in self.groups for format in self.formats(group[0]) if is_slow(format)}
        far_widths = [bits for bits in slow_widths if self._holds(bits + reach)]
        if not far_widths:
            return
        for group in self.groups:
            left = [format for format in self.formats(group[0]) if not (is_slow(format) and format.bits in far_widths)]
            if left and left[0].bits < max(far_widths) + reach:
                for parameter in group:
                    self._narrow_to(parameter, left)

    def drop_formats_that_need_statistics(self) -> None:
        """If the budget can do without them."""
        left = []
        for parameter in self.kept:
            formats = self.formats(parameter)
            left.append((parameter, [format for format in formats if not needs_statistics(format)] or formats))
        least = self.fixed_bytes + sum(self.bytes_of(parameter, formats[0]) for parameter, formats in left)
        if self.limit is not None and least <= self.limit:
            for parameter, formats in left:
                self._narrow_to(parameter, formats)

    def solved(self, losses: Mapping[str, Losses]) -> Solution:
        """With a pick for each of its groups."""

        def cost(group: Sequence[Parameter], formats: Sequence[RowFormat]) -> Cost:
            pairs = list(zip(group, formats, strict=True))
            size = sum(self.bytes_of(parameter, format) for parameter, format in pairs)
            return Cost(size, sum(losses[parameter.source.name].by_format[format] for parameter, format in pairs))

        items = [
            [cost(group, formats) for formats in zip(*map(self.formats, group), strict=True)] for group in self.groups
        ]
        return Solution.within(self.limit, items, self.fixed_bytes)
