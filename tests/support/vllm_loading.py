"""Builds vLLM's own model for each folder, and has it load the weights. Run as: ANSWER.json FOLDER...

This is vLLM's Python code alone, which `make vllm-source` fetches. Nothing is computed, so no kernel is chosen.
The answer gives each folder's error, or null.
"""

# ruff: noqa: E402

import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers

transformers.utils.is_torchvision_available()  # It keeps this answer, and so never takes the stand-in for real.
for package in (
    "torchvision",
    "torchvision.transforms",
    "torchvision.transforms.v2",
    "llguidance",
    "xgrammar",
    "outlines_core",
    "cv2",
):
    sys.modules[package] = MagicMock(__spec__=MagicMock())

from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.config import model as model_settings
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype


def load(folder):
    """With its layers for multi-token prediction, if it has them."""
    stated = json.loads(Path(folder, "config.json").read_text())
    towers = {"mm_device_do_normalize": False}  # That would read the image processor, which needs torchvision.
    model_config = ModelConfig(folder, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, **towers)
    config = VllmConfig(model_config=model_config)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        destroy_model_parallel()
        ensure_model_parallel_initialized(1, 1)
        fill(config, model_config)
        if stated.get("text_config", stated).get("mtp_num_hidden_layers") or stated.get("num_nextn_predict_layers"):
            config.speculative_config = SpeculativeConfig(
                method="mtp",
                num_speculative_tokens=1,
                target_model_config=model_config,
                target_parallel_config=config.parallel_config,
            )
            fill(config, config.speculative_config.draft_model_config)


def fill(config, model_config):
    loader = DefaultModelLoader(config.load_config)
    loader.enable_weights_track = True
    loader.load_weights(initialize_model(config, model_config=model_config), model_config)


def error_of(folder):
    try:
        load(folder)
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    registry._run_in_subprocess = lambda inspect: inspect()
    type(current_platform).check_and_update_config = lambda *settings: None
    compressed_tensors_wNa16.choose_mp_linear_kernel = lambda layer: None
    compressed_tensors_moe_wna16.select_wna16_moe_backend = lambda **layer: (None, None)
    model_settings.processor_has_attr = lambda *names, **options: False  # Pixtral's needs torchvision.
    answer, *folders = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        Path(answer).write_text(json.dumps({folder: error_of(folder) for folder in folders}))
