"""Which formats each tensor may take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..formats import F32, FORMATS, row_format_named
from ..formats.protocol import RowFormat, legal, no_narrower
from ..runtime.errors import InputError, some
from ..targets.model import Parameter, Role
from .request import Budget, PlanOptions, parse_setting


@dataclass(frozen=True)
class Allowed:
    formats: tuple[RowFormat, ...]
    why: str | None = None
    """Set where a rule has decided, and not the solver."""
    instead_of: str | None = None
    """What was asked for, where the tensor cannot have it."""


class Settings:
    """Those of --set, each a pattern and the name of a format."""

    def __init__(self, options: PlanOptions, parameters: Sequence[Parameter], named: Callable[[str], str]) -> None:
        self._settings = [parse_setting(text, named) for text in options.set]
        matrices = [parameter.source.name for parameter in parameters if parameter.role != Role.EXACT]
        for pattern, format in self._settings:
            matched = [parameter.source.name for parameter in parameters if pattern.search(parameter.source.name)]
            if not matched:
                raise InputError(f"--set '{pattern.pattern}' matches no tensor; their names are like {some(matrices)}")
            if format != "F32" and not set(matched) & set(matrices):
                raise InputError(f"--set '{pattern.pattern}' matches only tensors that stay exact: {some(matched)}")

    def last_for(self, names: Sequence[str]) -> tuple[str, str] | None:
        matching = ((one.pattern, format) for one, format in self._settings[::-1] if any(map(one.search, names)))
        return next(matching, None)


class Rules:
    """GGUF's."""

    def __init__(self, options: PlanOptions, parameters: Sequence[Parameter]) -> None:
        self._allowed = [format for format in FORMATS.values() if format in map(row_format_named, options.format_names)]
        self._settings = Settings(options, parameters, lambda text: row_format_named(text).name)

    def menus(
        self, parameters: Sequence[Parameter], names: Sequence[str], largest: float, budget: Budget
    ) -> list[Allowed]:
        """For slots that go together. `names` are theirs, and those of the tensors merged into them."""
        return [self._menu(parameters[0], names, largest, budget.format)] * len(parameters)

    def _menu(self, parameter: Parameter, names: Sequence[str], largest: float, wanted: RowFormat | None) -> Allowed:
        columns = parameter.shape[-1]
        if parameter.role == Role.EXACT:
            return Allowed((F32,), "the runtime reads it only as F32")
        if setting := self._settings.last_for(names):
            FORMATS[setting[1]].check(parameter.source.name, columns, largest)
            return Allowed((FORMATS[setting[1]],), f"--set '{setting[0]}' asks for it")
        if wanted and not wanted.refusal(columns, largest):
            return Allowed((wanted,), "--type asks for it")
        if not wanted and (formats := legal(self._allowed or FORMATS.values(), columns, largest)):
            # Nothing as wide as the source can beat the source itself.
            source = FORMATS[parameter.source.dtype]
            if source in formats:
                formats = [format for format in formats if format.bits < source.bits or format == source]
            return Allowed(tuple(formats))
        refused = wanted or self._allowed[0]
        formats = no_narrower(refused, legal(FORMATS.values(), columns, largest), [one.name for one in self._allowed])
        return Allowed(tuple(formats), refused.refusal(columns, largest), refused.name)
