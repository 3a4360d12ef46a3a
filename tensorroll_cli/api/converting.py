"""llama.cpp's converter, for the families that we lack. What it writes is then a source like any other."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from ..models import Model
from ..models.families import model_type
from ..runtime.errors import InputError, TensorRollError
from ..runtime.files import check_space, partial_of, stamp
from ..runtime.jobs import Resources
from ..runtime.journal import Section
from ..runtime.observer import note
from ..sources import open_checkpoint
from ..sources.adapter.config import MERGE_IT

VARIABLE, _SCRIPT = "TENSORROLL_CONVERTER", "convert_hf_to_gguf.py"
_LINES_SHOWN = 3


def lacks_family(model: Model) -> bool:
    """Whether only the converter could make a GGUF file of it."""
    return not model.has_standard_names and bool(model.checkpoint.config)


def _options(model: Model) -> list[str]:
    """The type that changes no value."""
    dtypes = {tensor.dtype for tensor in model.tensors.values() if tensor.numeric and len(tensor.shape) > 1}
    return ["--outtype", "bf16" if "BF16" in dtypes else "f16" if "F16" in dtypes else "f32"]


def find_converter(model: Model, given: str | Path | None) -> Path:
    """The script, or the folder of llama.cpp's source that holds it."""
    if adapter := model.source.adapter:
        raise InputError(f"{adapter.model}: this family needs the converter, which reads no adapter; {MERGE_IT}")
    given = given or os.environ.get(VARIABLE)
    if not given:
        name = shlex.quote(model.source.model)
        remote = " --remote" if model.source.hub_revision else ""
        raise InputError(
            f"{model.source.model}: the architecture {model_type(model.checkpoint.config)!r} is none of those that "
            "tensorroll writes as GGUF by itself. If llama.cpp runs it, run "
            "`git clone https://github.com/ggml-org/llama.cpp && pip install torch transformers`, then the same "
            f"command with `--converter llama.cpp/{_SCRIPT}`. Or run `python llama.cpp/{_SCRIPT}{remote} {name} "
            "--outfile model.gguf`, and give model.gguf in its place"
        )
    path = Path(given).expanduser()
    path = path / _SCRIPT if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path}: no such converter; give the path of llama.cpp's {_SCRIPT}")
    return path.absolute()


def converted_bytes(model: Model) -> int:
    return sum(tensor.bytes for tensor in model.checkpoint.stored.values())


def conversion_section(converter: Path, resources: Resources) -> Section:
    return resources.section("Converting", {"the converter": str(converter)}, as_asked=False)


def converted(model: Model, converter: Path, output: Path, kept: Section | None = None) -> Model:
    """`kept` remembers a finished conversion, so that a resumed run does not repeat it."""
    if not (kept and output.exists() and kept.done.get("finished") == stamp(output)):
        output.parent.mkdir(exist_ok=True)
        check_space(output, converted_bytes(model))
        note(f"converting {model.source.name} with {converter}")
        unfinished, folder = partial_of(output), model.checkpoint.folder
        # A script runs in our Python, which has torch for calibration. Anything else is a program of its own.
        command = [sys.executable, str(converter)] if converter.suffix == ".py" else [str(converter)]
        command += [str(folder), *_options(model)]
        command += ["--outfile", str(unfinished), f"--model-name={model.source.name}"]
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
            if done.returncode or not unfinished.is_file():
                lines = [line.strip() for line in (done.stdout + done.stderr).splitlines() if line.strip(" *^~")]
                said = " | ".join(lines[-_LINES_SHOWN:]) or "nothing"
                raise TensorRollError(
                    f"{converter} failed on {model.source.model}, with status {done.returncode}. It said: {said}. "
                    "If it needs other packages or options, run it yourself, and give its file as the model"
                )
            unfinished.replace(output)
        finally:
            unfinished.unlink(missing_ok=True)
        if kept:
            kept.add("finished", stamp(output))
    return Model(open_checkpoint(output))
