from pathlib import Path

from . import flags
from .terminal import Terminal

EXAMPLES = (
    "tensorroll serve smol.roll.safetensors",
    "tensorroll serve smol.roll.safetensors --port 8000",
)
FLAGS = (
    flags.argument("CONTAINER", "A roll container of a causal language model, with its config and tokenizer."),
    flags.host("--host ADDRESS", "Where to listen. Any but the loopback address needs an API key.", str, "127.0.0.1"),
    flags.host("--port N", "The port, or 0 for any that is free.", int, 8080),
    flags.host("--api-key KEY", "The key that clients must send. Or set TENSORROLL_API_KEY, which `ps` does not show."),
)


def serve(terminal: Terminal, container: Path, host: str, port: int, api_key: str | None) -> None:
    """Run a roll container behind OpenAI's API.

    It answers chat completions, completions and the model list under /v1, until Ctrl-C. The weights stay packed.
    """
    from ..api.serve import serve
    from .results import ServeResult

    try:
        with serve(container, host, port, api_key) as server:
            result = ServeResult(url=server.url, model=server.writer.name, context=server.writer.context)
            line = f"Serving {result.model} at {result.url}, with a context of {result.context:,} tokens"
            terminal.show(result.as_json(), [line])
            server.wait()
    except KeyboardInterrupt as error:
        raise terminal.fail("interrupted; the server has stopped", 130) from error
