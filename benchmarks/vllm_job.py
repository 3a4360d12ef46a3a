"""What vllm_check.py asks of vLLM, in that tool's own environment. The answer is JSON, in a file."""

import argparse
import json
import re
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def run(folder: Path, ids: list[int]) -> dict[str, object]:
    """Each position's log-probabilities for its likeliest next tokens, and the bytes of the embedding once loaded."""
    import torch
    from vllm import LLM, SamplingParams

    torch.cpu._init_amx()  # vLLM leaves asking the kernel for it to oneDNN's x86 code, which this build lacks.
    settings = {"max_model_len": 128, "max_logprobs": 64, "enforce_eager": True}
    model = LLM(str(folder), dtype="bfloat16", distributed_executor_backend="uni", **settings)
    asked = SamplingParams(max_tokens=1, prompt_logprobs=64, detokenize=False)
    (answer,) = model.generate({"prompt_token_ids": ids}, asked)
    return {
        "logprobs": [{id: one.logprob for id, one in own.items()} for own in answer.prompt_logprobs[1:]],
        "embedding": model.apply_model(lambda loaded: loaded.model.embed_tokens.weight.nbytes)[0],
    }


def _chosen(choose: Callable[[], object]) -> str:
    """Some schemes look for a kernel as they are made."""
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsScheme

    try:
        return type(choose()).__name__
    except ValueError as error:
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        for scheme in (one for one in owners if isinstance(one, CompressedTensorsScheme)):
            return f"{type(scheme).__name__} ({error})"
        raise


def select(folder: Path) -> list[str]:
    """The schemes that it chooses for the folder's Linear modules, under the names that it gives them."""
    import torch
    from safetensors import safe_open
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

    config = CompressedTensorsConfig.from_config(
        json.loads((folder / "config.json").read_text())["quantization_config"]
    )
    config.packed_modules_mapping, found = FUSED, set()
    whole = VllmConfig(model_config=ModelConfig(str(folder)))
    with safe_open(folder / "model.safetensors", "pt") as stored, set_current_vllm_config(whole):
        for key in stored.keys():  # noqa: SIM118
            if (name := key.removesuffix(".weight_scale")) != key and ".experts." not in name:
                for fused, parts in FUSED.items():
                    name = re.sub(rf"\b({'|'.join(parts)})$", fused, name)
                found.add(_chosen(partial(config.get_scheme, torch.nn.Linear(1, 1), name)))
    return sorted(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answer", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--ids", type=json.loads, help="run the one folder on these; without them, only select")
    arguments = parser.parse_args()
    answer = run(*arguments.folders, arguments.ids) if arguments.ids else list(map(select, arguments.folders))
    arguments.answer.write_text(json.dumps(answer))
