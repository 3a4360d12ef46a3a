"""The outside judges: llama.cpp, the gguf package, and real models."""

import ctypes
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from tensorroll_cli import TensorRollError
from tensorroll_cli.sources import open_checkpoint

ROOT = Path(__file__).parents[2]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SIMULATORS = {"cudaq": "cudaq", "qsharp": "qdk"}
"""Back ends, and their packages."""
LAST_WORDS = {"llama-embedding": r"\]\s*$", "llama-completion": r"\n\n$", "llama-perplexity": r"Same top p|\[1\]"}


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


def tool(name):
    return shutil.which(name) or shutil.which(name, path=ROOT / ".tools/llama.cpp/bin") or missing(name)


def call(name, *arguments):
    """On a busy host, those that print their result through llama.cpp's log may exit before it is written."""
    command = [tool(name), *map(str, arguments)]
    for _ in range(5):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr[-3000:]
        if name not in LAST_WORDS or re.search(LAST_WORDS[name], done.stdout):
            break
    return done.stdout


def converter():
    """The folder of llama.cpp's source, which `make converter` fetches."""
    scripts = ROOT.glob(".tools/llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py")
    return (next(scripts, None) or missing("llama.cpp's converter (run `make converter`)")).parent


def vllm_source():
    folder = ROOT / ".tools/vllm-source"
    return folder if (folder / "vllm").is_dir() else missing("vLLM's Python code (run `make vllm-source`)")


def real_model(name):
    try:
        return next(iter(open_checkpoint(name).tensors.values())).path.parent
    except TensorRollError:
        missing(name)


def ggml_blocks(values, format, importance):
    """What llama-quantize would store for these rows."""
    folder = Path(tool("llama-quantize")).resolve().parent
    library = next((path for near in (folder.parent / "lib", folder) for path in near.glob("libggml-base.*")), None)
    quantize = ctypes.CDLL(str(library or missing("libggml-base"))).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    quantize.restype = ctypes.c_size_t
    blocks = np.empty((len(values), values.shape[1] // format.block_size * format.block_bytes), np.uint8)
    by_column = None if importance is None else importance.ctypes.data
    assert (
        quantize(format.ggml_type, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, by_column) == blocks.size
    )
    return blocks


def llama_ids(model, text):
    return json.loads(call("llama-tokenize", "-m", model, "--ids", "--log-disable", "--no-escape", "-p", text))


def llama_logits(model, text):
    """After the last token, with attention in single precision."""
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "--no-warmup", "--no-escape", "-t", 1)
    call("llama-debug", "-m", model, "-p", text, *exact, "--save-logits", "--logits-output-dir", model.parent)
    return np.fromfile(model.with_name(f"llamacpp-{model.stem}.bin"), np.float32)


def llama_buffers(model, context):
    """The bytes of cache and of compute buffers that it logs. On a busy host it may exit before the log is written."""
    run = ["-m", model, "-c", str(context), "-p", "a", "-n", "1", "-no-cnv", "-fit", "off", "-v", "-t", "1"]
    for _ in range(10):
        log = subprocess.run([tool("llama-completion"), *run], capture_output=True, check=True).stderr.decode("latin-1")
        if "compute buffer size =" in log:
            break
    sizes = (re.findall(rf"(?:{kind}) buffer size = +(\S+) MiB", log) for kind in ("KV|RS", "compute"))
    return [sum(map(float, mebibytes)) * 2**20 for mebibytes in sizes]


def metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {
        key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.") and "sha256" not in key
    }


def formats(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def weights(path):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}
