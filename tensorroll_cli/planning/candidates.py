"""Which formats each tensor may take, under --set, --type and --formats."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..formats import F32, FORMATS
from ..models.parameters import Parameter
from ..runtime.errors import InputError, some
from ..sources.tensor import ARRAY_TYPES
from ..targets.target import Candidates, FlatTarget
from .budget import Budget
from .request import FormatOptions, settings_among


def _named(text: str, target: FlatTarget) -> list[str]:
    """A `*` stands for any characters."""
    if "*" not in text:
        return [target.format_name(text)]
    known = list(dict.fromkeys(name for parameter in target.parameters for name in target.formats(parameter)))
    names = [name for name in known if fnmatchcase(name, text.strip().upper())]
    if not names:
        raise InputError(f"--formats '{text}' matches no format of a {target.noun}; their names are like {some(known)}")
    return names


class Rules:
    def __init__(self, options: FormatOptions, target: FlatTarget) -> None:
        self._target, self._among = target, [name for text in options.format_names for name in _named(text, target)]
        by_name = {parameter.source.name: parameter for parameter in target.parameters} if options.set else {}
        source_names = {name: parameter.source_names for name, parameter in by_name.items()}
        target_names = {name: [target.place(parameter).tensor] for name, parameter in by_name.items()}
        self._settings = settings_among(options.set, target.format_name, source_names, target_names)
        matrices = [name for name, parameter in by_name.items() if parameter.role.matrix]
        floats = {name for name, parameter in by_name.items() if target.unquantizable(parameter)}
        for pattern, format, matched in self._settings:
            if not matched:
                raise InputError(f"--set '{pattern}' matches no tensor; their names are like {some(matrices)}")
            if format != "F32" and not matched & set(matrices) and not (format in ARRAY_TYPES and matched & floats):
                raise InputError(f"--set '{pattern}' matches only tensors that stay exact: {some(sorted(matched))}")

    @property
    def names_formats(self) -> bool:
        return bool(self._among)

    def _exact(self, parameter: Parameter, wanted: str | None) -> Candidates:
        target, name = self._target, parameter.source.name
        kept = target.exact or target.kept_as(parameter) or FORMATS.get(parameter.source.dtype, F32)
        cause = target.unquantizable(parameter)
        asked = next((format for _, format, matched in self._settings if name in matched), wanted)
        if not cause:
            return Candidates([kept.name], target.why_exact)
        if asked not in ARRAY_TYPES:
            raise InputError(
                f"{name}: {cause}; write a .gguf, a folder for MLX or a roll container, or keep them so with "
                f"--set 'experts|moe={kept.name}'"
            )
        return Candidates([asked], cause)

    def candidates(
        self, together: Sequence[Parameter], names: Sequence[str], largest: float, budget: Budget
    ) -> Candidates:
        """For parameters that share a format. `names` are theirs, and those of the tensors merged into them."""
        target, lead = self._target, together[0]
        wanted = target.format_name(budget.type) if budget.type else None
        if not lead.role.matrix:
            return self._exact(lead, wanted)
        by_columns = {parameter.stored_shape[-1]: target.formats(parameter) for parameter in together}
        lead_formats = by_columns[lead.stored_shape[-1]]

        def refusal(name: str) -> str | None:
            if name not in lead_formats:
                return target.why_not(lead, name)
            causes = (formats[name].refusal(columns, largest) for columns, formats in by_columns.items())
            return next(filter(None, causes), None) or target.objection(lead, lead_formats[name])

        for pattern, format, matched in self._settings:
            if not matched.isdisjoint(names):
                if cause := refusal(format):
                    fitting = ", ".join(name for name in target.formats(lead) if not refusal(name))
                    raise InputError(
                        f"{lead.source.name}: {cause}, so --set '{pattern}' cannot make it {format}; "
                        f"these fit: {fitting}"
                    )
                return Candidates([format], f"--set '{pattern}' asks for it")
        return target.candidates(lead, refusal, wanted, self._among)
