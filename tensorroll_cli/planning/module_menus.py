"""Which formats each module of compressed-tensors may take."""

from collections.abc import Sequence

from ..formats import FORMATS, format_named
from ..formats.group import group_format_name
from ..formats.protocol import RowFormat
from ..runtime.errors import InputError
from ..targets.compressed_tensors import CompressedModel
from ..targets.model import Parameter, Role
from .allowed import Allowed, Settings
from .request import Budget, PlanOptions


def _named(text: str) -> str:
    name = format_named(text).name
    return name if name in ("F16", "BF16", "F32") else group_format_name(text)


class ModuleRules:
    def __init__(self, options: PlanOptions, model: CompressedModel) -> None:
        self._model, self._allowed = model, list(map(_named, options.format_names))
        self._settings = Settings(options, model.parameters, _named)

    def menus(
        self, parameters: Sequence[Parameter], names: Sequence[str], largest: float, budget: Budget
    ) -> list[Allowed]:
        lead, offers = parameters[0], [self._model.formats(parameter) for parameter in parameters]
        if lead.role == Role.EXACT:
            return [Allowed((FORMATS.get(lead.source.dtype, FORMATS["F32"]),), "it is no Linear module's matrix")]

        def refusal(name: str) -> str | None:
            if name not in offers[0]:
                return "vLLM and transformers read an embedding only as FP8, F16, BF16 or F32"
            found = (
                own[name].refusal(parameter.shape[-1], largest)
                for parameter, own in zip(parameters, offers, strict=True)
            )
            return next(filter(None, found), None)

        def menus(chosen: Sequence[str], why: str | None = None, instead_of: str | None = None) -> list[Allowed]:
            return [Allowed(tuple(own[name] for name in chosen), why, instead_of) for own in offers]

        if setting := self._settings.last_for(names):
            if cause := refusal(setting[1]):
                raise InputError(f"{lead.source.name}: {cause}, so --set '{setting[0]}' cannot make it {setting[1]}")
            return menus([setting[1]], f"--set '{setting[0]}' asks for it")
        wanted, source = _named(budget.type) if budget.type else None, FORMATS[lead.source.dtype]
        if wanted and not refusal(wanted) and not (wanted == "FP8" and lead.role == Role.EMBEDDING):
            return menus([wanted], "--type asks for it")
        legal = {name: format for name, format in offers[0].items() if not refusal(name)}
        # Nothing as wide as the source can beat it, and FP8 loses more than INT8:channel in the same bytes.
        useful = [name for name, format in legal.items() if format.bits < source.bits or format == source]
        if lead.expert:  # transformers cannot load experts that are floats.
            useful = [name for name in useful if legal[name].bits < 16] or useful
        if lead.role == Role.EMBEDDING:
            if wanted or (self._allowed and "FP8" not in self._allowed):
                return menus(useful[-1:], "it is no Linear module, so it stays as it is")
            return menus(useful)
        if not wanted and (chosen := [name for name in (legal if self._allowed else useful) if self._offered(name)]):
            return menus(chosen)
        refused = wanted or self._allowed[0]
        return menus([_no_narrower(offers[0][refused], legal)], refusal(refused), refused)

    def _offered(self, name: str) -> bool:
        return name in self._allowed if self._allowed else name != "FP8"


def _no_narrower(wanted: RowFormat, legal: dict[str, RowFormat]) -> str:
    return next(name for name, format in legal.items() if format.bits >= wanted.bits and name != "FP8")
