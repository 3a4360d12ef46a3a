"""What mlx-lm's classes call each parameter, and which they hold together or apart."""

from ...models.families.base import Family
from ...models.language import LanguageModel
from ...models.parameters import HEAD, Parameter


def parameters_of(language: LanguageModel) -> list[Parameter]:
    """Matrices are [outputs, inputs]. All else is as the source has it, and mlx-lm adjusts that as it loads it."""
    family = language.family
    wholes = {module.source.name: module for module in language.modules}
    by_source = dict[str, Parameter]()
    for parameter in language.parameters:
        if parameter.within and family.mlx_keeps_whole(parameter):
            parameter = wholes[parameter.within.whole]
        for run in language.split_runs(parameter):
            by_source[run.source.name] = run.as_saved()
    stacks = dict[str, list[Parameter]]()
    for parameter in by_source.values():
        stacks.setdefault(family.mlx_name(parameter.name), []).append(parameter)
    return [parameter for stack in stacks.values() for parameter in stack]


def name_of(family: Family, parameter: Parameter) -> str:
    name = family.mlx_name(parameter.name)
    if parameter.role != HEAD:
        name = f"model.{name}"
    return f"language_model.{name}" if family.mlx_wraps else name
