"""A roll container behind OpenAI's API."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..inference.serving import require_extra
from ..inference.serving.access import Access
from ..runtime.text import without_surrogates
from .load_model import carried_tokenizer, load_model

if TYPE_CHECKING:
    from ..inference.serving.server import Server


@contextmanager
def serve(container: str | Path, host: str, port: int, api_key: str | None = None) -> Iterator["Server"]:
    """It answers until the block ends. The port is taken first, so that a wrong one does not cost a load."""
    access = Access(host, port, api_key)
    require_extra()
    with access.listen() as listener:
        from ..inference.serving.server import serving, without_advice

        name = without_surrogates(Path(container).name)
        with without_advice():
            tokenizer = carried_tokenizer(container, text_only=True)
            model = load_model(container)
            with serving(name, model, tokenizer, access, listener) as server:
                yield server
