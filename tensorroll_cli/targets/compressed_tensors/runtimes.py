"""What vLLM and transformers load. docs/compressed-tensors.md says how each rule is known."""

from collections.abc import Mapping, Sequence

from ...formats.fp4 import PlanarFp4
from ...formats.group import GroupFormat
from ...formats.protocol import PlanarFormat, RowFormat
from ...models.parameters import Parameter

_USUAL_WIDTHS = (4, 8)


def failure(parameter: Parameter, format: RowFormat) -> str | None:
    """Only --set and a plan can choose such a format."""
    if not parameter.expert:
        return None
    if format.name == "FP8":
        return "vLLM does not load experts whose weights alone are FP8"
    if format.name == "NVFP4":
        return "transformers ignores the global scale of NVFP4 experts"
    if isinstance(format, GroupFormat) and format.per_channel:
        return "vLLM loads experts with a scale a row only where its Marlin kernels run"
    return None


def requirement(format: RowFormat, dtype: str) -> str | None:
    """`dtype` is the model's."""
    if isinstance(format, PlanarFp4) and dtype != "BF16":
        return f"transformers runs {format.name} only in BF16; load the folder with dtype='bfloat16'"
    if isinstance(format, PlanarFormat) and format.code_bits not in _USUAL_WIDTHS:
        return (
            "widths other than 4 and 8 bits need vLLM 0.36 on an NVIDIA GPU, or transformers 5.27 with "
            "compressed-tensors 0.21, and vLLM's Marlin and Machete kernels lack them"
        )
    return None


def why_left_out(format: RowFormat, formats: Mapping[str, RowFormat], asked: Sequence[str]) -> str | None:
    """Why the planner leaves out a format that neither --type nor --formats names."""
    if format.name in asked or not isinstance(format, PlanarFormat):
        return None
    if not format.name.startswith("INT"):
        return f"integers lose less than {format.name} in its bytes"
    named = [formats[name] for name in asked]
    widths = {other.code_bits for other in named if isinstance(other, PlanarFormat)}
    if format.code_bits not in (*_USUAL_WIDTHS, *widths):
        return "fewer runtimes load its width"
    return None
