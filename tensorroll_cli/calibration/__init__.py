"""Statistics and evaluation. Only here and in inference/ are torch and transformers imported."""

from ..runtime.extras import require_packages

TORCH_BYTES = 100 << 20
"""Its code and its libraries' buffers, which come as they are first used."""


def require_extra() -> None:
    require_packages(("torch", "transformers"), "calibrate", needed_by="this")
