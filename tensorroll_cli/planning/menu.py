"""What each tensor may become under one budget, with the model padded in one way or not at all."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, NoReturn

from ..formats.protocol import RowFormat
from ..models.parameters import EMBEDDING, Parameter
from ..runtime.sizes import rounded, show_size
from ..sources.scan import Scan
from ..targets.target import Candidates, FlatTarget
from .budget import Budget
from .candidates import Rules
from .losses import Losses
from .solver import Cost, solve


def is_copy_of_twin(parameter: Parameter, scans: Mapping[str, Scan]) -> bool:
    twin = scans.get(parameter.twin or "")
    return twin is not None and twin.chunks == scans[parameter.source.name].chunks


class Choice(NamedTuple):
    menu: "Menu"
    items: list[list[Cost]]
    """For each of the menu's sets."""
    picks: list[int]

    @property
    def cost(self) -> Cost:
        chosen = [costs[pick] for costs, pick in zip(self.items, self.picks, strict=True)]
        return Cost(self.menu.fixed_bytes + sum(one.bytes for one in chosen), sum(one.loss for one in chosen))


class Menu:
    def __init__(self, target: FlatTarget, rules: Rules, scans: Mapping[str, Scan], budget: Budget) -> None:
        self.target, self.budget, self._named = target, budget, rules.names_formats
        self.merged = [one for one in target.parameters if is_copy_of_twin(one, scans)]
        self.kept, sets = [one for one in target.parameters if not is_copy_of_twin(one, scans)], defaultdict(list)
        for place, one in enumerate(self.kept):
            sets[target.together(one) or place].append(one)
        self.sets = list(sets.values())
        """Of the parameters that share a format."""
        self.weights = sum(math.prod(one.shape) for one in self.kept)
        self.limit, self.allowed = budget.limit(self.weights), dict[str, Candidates]()
        for together in self.sets:
            names = [one.source.name for one in together]
            twins = [other.source.name for other in self.merged if other.twin in names]
            extreme = max(scans[name].largest for name in names)
            self.allowed |= dict.fromkeys(names, rules.candidates(together, names + twins, extreme, budget))
        self.fixed_bytes = target.fixed_bytes(self.kept, self.limit)

    def formats(self, parameter: Parameter) -> list[RowFormat]:
        """Narrowest first."""
        return list(map(self.target.formats(parameter).__getitem__, self.allowed[parameter.source.name].formats))

    def bytes_of(self, parameter: Parameter, format: RowFormat) -> int:
        size = format.bytes_of(parameter.stored_shape) if parameter.source.numeric else parameter.source.bytes
        return rounded(size, self.target.alignment)

    @cached_property
    def _least_sizes(self) -> list[int]:
        return [self.bytes_of(one, self.formats(one)[0]) for one in self.kept]

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + sum(self._least_sizes)

    @property
    def fits(self) -> bool:
        return self.limit is None or self.least_bytes <= self.limit

    def refuse(self) -> NoReturn:
        unpacked = [
            f", with {show_size(size)} of embedding, which cannot be packed"
            for one, size in zip(self.kept, self._least_sizes, strict=True)
            if one.role == EMBEDDING and min(format.bits for format in self.target.formats(one).values()) >= 8
        ]
        # Larger files have longer headers.
        least = sum(self._least_sizes) + self.target.fixed_bytes(self.kept, 2 * self.least_bytes)
        narrower = f" ({self.target.narrower})" if self.target.narrower and not self._named else ""
        raise self.budget.refusal(least, self.weights, "".join(unpacked) + narrower)

    def drop_slow_formats(self, reach: float) -> None:
        """Those that are more than `reach` bits narrower than the budget lets every tensor be."""
        if self.limit is None:
            return
        room, counts = self.limit - self.fixed_bytes, [math.prod(one.stored_shape) for one in self.kept]
        slow = {format.bits for together in self.sets for format in self.formats(together[0]) if format.slow}
        far = [
            bits
            for bits in slow
            if sum(map(max, self._least_sizes, ((bits + reach) * count / 8 for count in counts))) <= room
        ]
        for together in self.sets if far else ():
            formats, allowed = self.formats(together[0]), self.allowed[together[0].source.name]
            left = [format for format in formats if not (format.slow and format.bits in far)]
            if left and left[0].bits < max(far) + reach:
                fewer = allowed._replace(formats=[format.name for format in left])
                self.allowed |= dict.fromkeys((one.source.name for one in together), fewer)

    def drop_formats_that_need_a_guide(self) -> None:
        """If the budget can do without them."""
        left = {
            one.source.name: [format for format in self.formats(one) if not format.needs_guide] or self.formats(one)
            for one in self.kept
        }
        least = self.fixed_bytes + sum(self.bytes_of(one, left[one.source.name][0]) for one in self.kept)
        if self.limit is not None and least <= self.limit:
            for name, formats in left.items():
                self.allowed[name] = self.allowed[name]._replace(formats=[format.name for format in formats])

    def solved(self, losses: Mapping[str, Losses]) -> Choice:
        items = [
            [
                Cost(
                    sum(self.bytes_of(one, format) for one, format in zip(together, alike, strict=True)),
                    sum(losses[one.source.name].by_format[format] for one, format in zip(together, alike, strict=True)),
                )
                for alike in zip(*map(self.formats, together), strict=True)
            ]
            for together in self.sets
        ]
        room = sum(max(costs).bytes for costs in items) if self.limit is None else self.limit - self.fixed_bytes
        return Choice(self, items, solve(items, room, slack=self.limit and self.limit // 100))
