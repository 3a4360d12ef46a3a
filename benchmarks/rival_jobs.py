"""One job of llm-compressor or AutoRound. rivals.py runs it in that tool's own environment."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job", choices=["gptq", "autoround", "autoround-gguf"])
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("out")
parser.add_argument("--samples", type=int, required=True)
parser.add_argument("--steps", type=int, required=True)
arguments = parser.parse_args()
LENGTH, GROUP = 512, 64  # SmolLM2's rows of 576 do not divide by the presets' 128.

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
ids = tokenizer(arguments.text.read_text(), return_tensors="pt").input_ids[0]
samples = ids[: arguments.samples * LENGTH].view(-1, LENGTH)

if arguments.job == "gptq":
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    recipe = GPTQModifier(config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto")
    rows = Dataset.from_dict({"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()})
    oneshot(model=model, dataset=rows, recipe=recipe, max_seq_length=LENGTH, num_calibration_samples=len(samples))
    model.save_pretrained(arguments.out, save_compressed=True)
else:
    from auto_round import AutoRound

    # Its makers advise no tuning for GGUF above 3 bits. Their light recipe has 50 steps at this rate.
    gguf = arguments.job.endswith("gguf")
    tuned = {"scheme": "W4A16", "group_size": GROUP, "iters": arguments.steps, "lr": min(5e-3, 1 / arguments.steps)}
    tool = AutoRound(
        arguments.model,
        dataset=list(samples[:, None]),
        nsamples=len(samples),
        seqlen=LENGTH,
        batch_size=4,
        device_map="cpu",
        enable_torch_compile=False,
        **{"scheme": "GGUF:Q4_K_M", "iters": 0} if gguf else tuned,
    )
    tool.quantize_and_save(arguments.out, format="gguf:q4_k_m" if gguf else "llm_compressor")
