"""OpenAI's API over a loaded model. transformers' own server loads models by name, so it cannot be given ours."""

from importlib.util import find_spec

from ...runtime.errors import UnavailableError


def require_extra() -> None:
    needed = "fastapi", "uvicorn", "jinja2", "torch", "transformers"
    if lacking := [name for name in needed if find_spec(name) is None]:
        raise UnavailableError(
            f"serving needs {' and '.join(lacking)}, from the serve extra; "
            "in a clone of tensorroll, run: pip install '.[serve]'"
        )
