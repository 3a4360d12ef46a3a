"""Statistics and evaluation. Only here and in inference/ are torch and transformers imported."""

from importlib.util import find_spec

from ..runtime.errors import UnavailableError

TORCH_BYTES = 100 << 20
"""Its code and its libraries' buffers, which come as they are first used."""


def require_extra() -> None:
    if lacking := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise UnavailableError(
            f"this needs {' and '.join(lacking)}, from the calibrate extra; "
            "in a clone of tensorroll, run: pip install '.[calibrate]'"
        )
