"""Which formats each tensor may take."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.scan import Scan
from ..errors import InputError, some
from ..formats import F32, FORMATS, Format, format_named, legal, no_narrower
from ..targets.model import Role, Slot
from .request import PlanOptions, parse_setting


@dataclass(frozen=True)
class Menu:
    formats: tuple[Format, ...]
    why: str | None = None
    """Set where a rule has decided, and not the solver."""
    instead_of: str | None = None
    """What was asked for, where the tensor cannot have it."""


class Rules:
    def __init__(self, options: PlanOptions, slots: Sequence[Slot]) -> None:
        names = [name for text in options.formats for name in text.split(",") if name.strip()]
        self._allowed = [format for format in FORMATS.values() if format in map(format_named, names)]
        self._settings = [parse_setting(text, format_named) for text in options.set]
        matrices = [slot.source.name for slot in slots if slot.role != Role.EXACT]
        for pattern, format in self._settings:
            matched = [slot.source.name for slot in slots if pattern.search(slot.source.name)]
            if not matched:
                raise InputError(f"--set '{pattern.pattern}' matches no tensor; their names are like {some(matrices)}")
            if format != F32 and not set(matched) & set(matrices):
                raise InputError(f"--set '{pattern.pattern}' matches only tensors that must be F32: {some(matched)}")

    def menu(self, slot: Slot, aliases: Sequence[str], scan: Scan, wanted: Format | None) -> Menu:
        """`aliases` are the tensors merged into this one; `wanted` is the format of --type."""
        name, columns = slot.source.name, slot.shape[-1]
        if slot.role == Role.EXACT:
            return Menu((F32,), "the runtime reads it only as F32")
        for pattern, format in reversed(self._settings):
            if any(pattern.search(known) for known in (name, *aliases)):
                format.check(name, columns, scan.largest)
                return Menu((format,), f"--set '{pattern.pattern}' asks for it")
        if wanted and not wanted.refusal(columns, scan.largest):
            return Menu((wanted,), "--type asks for it")
        if not wanted and (formats := legal(self._allowed or FORMATS.values(), columns, scan.largest)):
            # Nothing as wide as the source can beat the source itself.
            source = FORMATS[slot.source.dtype]
            if source in formats:
                formats = [format for format in formats if format.bits < source.bits or format == source]
            return Menu(tuple(formats))
        refused = wanted or self._allowed[0]
        formats = no_narrower(refused, columns, scan.largest, self._allowed)
        return Menu(tuple(formats), refused.refusal(columns, scan.largest), refused.name)
