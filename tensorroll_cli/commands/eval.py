from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..runtime.errors import InputError, TensorRollError
from ..runtime.sizes import show_size
from . import options as flag
from .terminal import table, terminal

EXAMPLES = (
    "tensorroll eval smol.gguf theirs.gguf --against HuggingFaceTB/SmolLM2-135M-Instruct --max-kl 0.05",
    "tensorroll eval out/ --against MODEL --text held-out.txt --json",
)


def eval(
    artifacts: Annotated[
        list[Path],
        Argument(metavar="ARTIFACT", help="Roll containers; GGUF files or compressed-tensors, ours or anyone's."),
    ],
    against: Annotated[str, Option("--against", metavar="MODEL", help="The checkpoint that they were made from.")],
    text: Annotated[Path | None, Option("--text", metavar="FILE", help="Measure on the start of this text.")] = None,
    max_kl: Annotated[
        float | None, Option("--max-kl", metavar="X", help="Exit with 1 if a mean KL divergence is above this.")
    ] = None,
    revision: flag.Revision = None,
    threads: flag.Threads = None,
    memory: flag.Memory = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Compare quantized models with their source.

    Gives KL divergence, top-token agreement and perplexity, by default on prose and code that come with Python. Needs
    the calibrate extra.
    """
    with terminal(json, quiet) as shown:
        from ..api.evaluate import evaluate

        if max_kl is not None and not max_kl >= 0:
            raise InputError(f"--max-kl {max_kl}: give a number that is not negative, such as 0.05")
        found = evaluate(artifacts, against, text, revision, flag.run_options(locals() | {"backend": "cpu"}))

        def number(value: float | None, digits: int) -> str:
            return "not finite" if value is None else f"{value:.{digits}f}"

        rows = [
            (
                score.path,
                show_size(score.bytes),
                f"{number(score.kl, 5)} +- {number(score.kl_standard_error, 5)}",
                number(score.kl_99th_percentile, 4),
                f"{score.top_token_agreement:.1%}",
                number(score.perplexity, 3),
            )
            for score in found.artifacts
        ]
        titles = ("model", "size", "mean KL", "99% KL", "same top", "perplexity")
        lines = table([titles, (found.against, "", "", "", "", number(found.perplexity, 3)), *rows], "<>>>>>")
        shown.show(found.as_json(), [*lines, f"On {found.tokens:,} tokens of {found.text}."])
        if max_kl is not None and (over := [one for one in found.artifacts if one.kl is None or one.kl > max_kl]):
            listed = ", ".join(f"{one.path} ({number(one.kl, 5)})" for one in over)
            raise TensorRollError(
                f"mean KL is above --max-kl {max_kl} in {listed}; give a larger budget, or calibrate if you have not"
            )
