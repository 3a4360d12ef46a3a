"""Where torch runs a model, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from ..runtime.errors import InputError, TensorRollError


def device_for(backend: str, number: int | None) -> str:
    """A GPU if torch has one, unless the back end is the processor or a simulator."""
    if backend in ("auto", "cuda") and torch.cuda.is_available():
        count = torch.cuda.device_count()
        if (number or 0) >= count:
            raise InputError(f"--device {number}: torch sees {count} GPUs, numbered from 0")
        return f"cuda:{number or 0}"
    return "mps" if backend == "auto" and number is None and torch.backends.mps.is_available() else "cpu"


def has_bf16(device: torch.device) -> bool:
    """In its hardware. Emulated, it is slower than F32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    flags: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # An older torch does not tell.
    return torch._C._has_mkldnn and any(map(flags.get, ("avx512_bf16", "amx_bf16", "bf16")))


def own_memory(device: torch.device) -> int | None:
    """What is free of it. None if the device shares the host's."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


@contextmanager
def torch_session(threads: int) -> Iterator[None]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    before = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad():
            yield
    except torch.OutOfMemoryError as error:
        raise TensorRollError("a block does not fit on the GPU; give another --device, or --backend cpu") from error
    finally:
        torch.set_num_threads(before[0])
        transformers.logging.set_verbosity(before[1])
