from pathlib import Path

from . import flags
from .flags import FlagValues
from .terminal import Terminal

EXAMPLES = (
    "tensorroll quantize HuggingFaceTB/SmolLM2-135M-Instruct --size 90MB -o smol.gguf",
    "tensorroll quantize MODEL --stats model.stats --bits 4 --bits 5 -o 'model-{budget}.gguf'",
    "tensorroll quantize MODEL --target compressed-tensors --type W4A16 --calibrate -o out/",
    "tensorroll quantize MODEL --target mlx --bits 4.5 --calibrate -o model-mlx/",
    "tensorroll quantize MODEL --lora my-adapter --text chats.jsonl --fit 8GB --context 16384 -o mine.gguf",
    "tensorroll quantize MODEL --max-kl 0.02 --calibrate -o smallest.gguf",
)
_CALIBRATE = flags.quality("--calibrate", "Calibrate first, on text that the model writes itself.")
FLAGS = flags.MODEL, flags.OUT, flags.FORCE, _CALIBRATE, flags.TEXT, flags.TOKENS, *flags.PLANNING, *flags.RUNNING


def quantize(
    terminal: Terminal, given: FlagValues, model: str, output: str, calibrate: bool, text: list[Path] | None
) -> None:
    """Write the best model that fits a budget.

    Give one budget, or several for a ladder of sizes from one measurement, with {budget} in OUT.
    An OUT that ends in .gguf is for llama.cpp; one that ends in .safetensors is a roll container, for any checkpoint.
    With --target compressed-tensors, OUT is a folder for vLLM and transformers; with --target mlx, for mlx-lm.
    """
    from ..api.quantize import quantize
    from ..planning.budget import output_paths
    from .summaries import run_summary

    budgets = given.budgets
    records = quantize(
        model, output, budgets, given.planning, given.running, calibrated=calibrate, text=text, tokens=given["tokens"]
    )
    terminal.show(*run_summary(output_paths(output, budgets), records, terminal.seconds))
