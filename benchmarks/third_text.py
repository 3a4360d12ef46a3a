"""Text for other tools to calibrate on, and not to be measured on: a small model writes it."""

from pathlib import Path

WRITER, SEQUENCES, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 160, 224


def third_text(path: Path) -> Path:
    """It starts from the openings that our own calibration uses."""
    if path.exists():
        return path
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tensorroll_cli.api.inputs import open_model
    from tensorroll_cli.calibration.text import Text

    torch.manual_seed(0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(WRITER), AutoTokenizer.from_pretrained(WRITER)
    openings = Text(open_model(WRITER), model.config.vocab_size).openings(SEQUENCES)
    given = tokenizer.pad({"input_ids": openings}, padding_side="left", return_tensors="pt")
    written = model.generate(**given, do_sample=True, top_k=0, min_new_tokens=LENGTH, max_new_tokens=LENGTH)
    path.write_text("\n\n".join(tokenizer.batch_decode(written, skip_special_tokens=True)))
    return path
