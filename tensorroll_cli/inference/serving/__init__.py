"""OpenAI's API over a loaded model. transformers' own server loads models by name, so it cannot be given ours."""

from ...runtime.extras import require_packages


def require_extra() -> None:
    require_packages(("fastapi", "uvicorn", "jinja2", "torch", "transformers"), "serve", needed_by="serving")
