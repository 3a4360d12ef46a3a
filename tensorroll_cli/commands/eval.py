from pathlib import Path

from ..runtime.errors import InputError, TensorRollError
from ..runtime.sizes import show_size
from . import flags
from .flags import FlagValues
from .terminal import Terminal, table

EXAMPLES = (
    "tensorroll eval smol.gguf theirs.gguf --against HuggingFaceTB/SmolLM2-135M-Instruct --max-kl 0.05",
    "tensorroll eval out/ --against MODEL --text held-out.txt --json",
)
_ARTIFACTS = flags.argument("ARTIFACT", "Containers; GGUF, compressed-tensors or MLX, ours or anyone's.", list[Path])
_AGAINST = flags.quality("--against MODEL", "The checkpoint that they were made from.", str, flags.REQUIRED)
_TEXT = flags.quality("--text FILE", "Measure on the start of this text, or of these training records.", list[Path])
_MAX_KL = flags.quality("--max-kl X", "Exit with 1 if a mean KL divergence is above this.", float)
FLAGS = (
    _ARTIFACTS,
    _AGAINST,
    _TEXT,
    _MAX_KL,
    flags.LORA,
    flags.REVISION,
    flags.CONVERTER,
    flags.TORCH_BACKEND,
    flags.DEVICE,
    flags.THREADS,
    flags.MEMORY,
)


def eval(terminal: Terminal, given: FlagValues, artifact: list[Path], against: str, max_kl: float | None) -> None:
    """Compare quantized models with their source.

    Gives KL divergence, top-token agreement and perplexity, by default on prose and code that come with Python. Needs
    the calibrate extra. llama-perplexity runs GGUF files of other families, and those compared with a GGUF source.
    """
    from ..api.evaluate import evaluate

    if max_kl is not None and not max_kl >= 0:
        raise InputError(f"--max-kl {max_kl}: give a number that is not negative, such as 0.05")
    text, *others = given["text"] or [None]
    if others:
        raise InputError("--text is given more than once; run eval for each text, as each has its own figures")
    evaluation = evaluate(
        artifact, against, text, given["revision"], given.running, converter=given["converter"], lora=given.lora
    )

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
        for score in evaluation.artifacts
    ]
    titles = ("model", "size", "mean KL", "99% KL", "same top", "perplexity")
    lines = table([titles, (evaluation.against, "", "", "", "", number(evaluation.perplexity, 3)), *rows], "<>>>>>")
    runtime = f" Measured by {evaluation.runtime}, which also rounds activations." if evaluation.runtime else ""
    terminal.show(evaluation.as_json(), [*lines, f"On {evaluation.tokens:,} tokens of {evaluation.text}.{runtime}"])
    if max_kl is None:
        return
    if over := [score for score in evaluation.artifacts if score.kl is None or score.kl > max_kl]:
        listed = ", ".join(f"{score.path} ({number(score.kl, 5)})" for score in over)
        raise TensorRollError(
            f"mean KL is above --max-kl {max_kl} in {listed}; give a larger budget, or calibrate if you have not"
        )
