"""Each family's GGUF file against the one that llama.cpp's converter writes: every tensor, and every key."""

import re
import subprocess
import sys
from pathlib import Path

import families
import gguf
import numpy as np
import pytest
import tiny
from models import test_families, test_newer_families
from outside import converter
from targets import test_llama_cpp

from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.models.families import FAMILIES

PLAIN = ["llama-3", "llama-biases", "llama-yarn", "mistral", "qwen2-yarn", "qwen3", "gpt2-untied"]
OLDER = ["gemma3", "gemma3_text", "phi3", "phi3 long", "mixtral", "qwen3_moe-stacked"]
NEWER = list(test_newer_families.MODELS)
NAMES = PLAIN + OLDER + NEWER


def write(folder, name):
    if name in PLAIN:
        return tiny.write_model(folder, name.split("-")[0], **test_llama_cpp.MODELS[name])
    return families.write(folder, name.split()[0], **(test_families.MODELS | test_newer_families.MODELS)[name])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    source, root = converter(), tmp_path_factory.mktemp("converted")
    folders = {name: write(root / name, name) for name in NAMES}
    for folder in folders.values():
        if (folder / "tokenizer.json").exists():
            tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    command = [sys.executable, Path(tiny.__file__).with_name("convert.py"), source, *folders.values()]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stderr)
    return folders


def contents(path):
    """Keys without their architecture, each with its types; and tensors."""
    reader = gguf.GGUFReader(path)
    prefix = f"{reader.fields['general.architecture'].contents()}."
    keys = {key.removeprefix(prefix): (one.types, one.contents()) for key, one in reader.fields.items() if "GGUF." not in key}
    return keys, {one.name: one for one in reader.tensors}


@pytest.mark.parametrize("name", NAMES)
def test_dump(name, converted, built, out):
    built(converted[name], "--type", "F32")
    (ours, a), (theirs, b) = contents(out), contents(converted[name] / "converted.gguf")
    for k in sorted(ours.keys() | theirs.keys()):
        if ours.get(k) != theirs.get(k):
            x, y = ours.get(k,(0,None))[1], theirs.get(k,(0,None))[1]
            if k.startswith(("general","tensorroll")) and k!="general.architecture": x,y = x is not None, y is not None
            if isinstance(x,list) and isinstance(y,list) and len(x)>50: x,y=len(x),(len(y),[(i,p,q) for i,(p,q) in enumerate(zip(x,y)) if p!=q][:2])
            print(f"\nDIFF|{name}|{k} {str(x)[:50]} / {str(y)[:80]}")
    for k in sorted(a.keys() | b.keys()):
        if k not in a or k not in b: print(f"\nDIFF|{name}|T {k} ours={k in a}")
        elif a[k].data.shape != b[k].data.shape or a[k].tensor_type != b[k].tensor_type: print(f"\nDIFF|{name}|T {k} {a[k].data.shape} {b[k].data.shape}")
        elif not np.array_equal(a[k].data, b[k].data): print(f"\nDIFF|{name}|T {k} values {np.abs(a[k].data/b[k].data-1).max():.1e}")
