"""The arguments and flags that commands share, and the options that they make up."""

from dataclasses import fields, replace
from functools import partial
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..runtime.errors import InputError
from ..runtime.sizes import TIME_LIMIT_SECONDS
from . import completions

if TYPE_CHECKING:
    from ..execution.options import RunOptions
    from ..planning.budget import Budget
    from ..planning.request import PlanOptions

PANELS = "Budget", "Quality", "Output", "Host", "Roll container and simulators", "Options"
Many = list[str]


def argument(name: str, help: str, kind: Any = Path) -> Parameter:
    annotation = Annotated[kind, Argument(metavar=name, help=help)]
    return Parameter(name.lower(), Parameter.KEYWORD_ONLY, annotation=annotation)


def _flag(panel: str, usage: str, help: str, kind: Any = str, default: Any = None, values: Any = None) -> Parameter:
    """`usage` is its spellings, then what stands for its value if it has one. `values` is for a shell to offer."""
    names = usage.split()
    if names[-1].startswith("-"):
        metavar, kind, default = None, bool, False
    else:
        metavar = names.pop()
    option = Option(*names, metavar=metavar, help=help, autocompletion=values, rich_help_panel=panel)
    kind = kind | None if default is None else kind
    annotation = Annotated[kind, option]
    return Parameter(names[0][2:].replace("-", "_"), Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


budget, quality, output, host, roll, other = (partial(_flag, panel) for panel in PANELS)
REQUIRED: Any = Parameter.empty

MODEL = argument("MODEL", "A .safetensors or .gguf file, a folder or a Hugging Face id.", str)
ARTIFACT = argument("ARTIFACT", "A file or folder that `quantize` or `run` wrote.")
OUT = output(
    "--output -o OUT", "The file to write, or the target's folder. Its record goes to OUT.run.json.", str, REQUIRED
)
FORCE = output("--force", "Replace an output that tensorroll did not write, or that has changed since.")
MODEL_OVERRIDE = other("--model MODEL", "The checkpoint, if it is not where the document says.")
REVISION = other("--revision REV", "A Hub branch, tag or commit.")
LORA = other("--lora ADAPTER", "A LoRA adapter to merge into the model: a folder or a Hugging Face id.", Many)
CONVERTER = other(
    "--converter PATH", "llama.cpp's convert_hf_to_gguf.py, for other families. Or set TENSORROLL_CONVERTER.", Path
)
TEXT = quality("--text FILE", "Calibrate on UTF-8 text, training records or a folder of them. It repeats.", list[Path])
TOKENS = quality("--tokens N", "Calibrate on about this many tokens; by default 14336.", int)
PLANNING = (
    budget("--size SIZE", "The most the file may take, as 90MB or 1.5GiB.", Many),
    budget("--bits BITS", "The file's bits for each weight.", Many),
    budget("--type FORMAT", "One format for every matrix.", Many, values=completions.formats),
    budget("--preset NAME", "The size and label of a llama.cpp preset, as Q4_K_M.", Many, values=completions.presets),
    budget("--fit SIZE", "All the memory that llama.cpp may take: weights, cache and buffers.", Many),
    budget("--context N", "The tokens that --fit leaves room for; by default 8192, or the model's most.", int),
    budget("--max-kl X", "The smallest file whose KL divergence, as `eval` measures it, is under this.", Many),
    quality("--stats STATS", "Statistics from `calibrate`: a better mix, and error feedback.", Path),
    quality("--imatrix FILE", "An importance matrix from llama-imatrix.", Path),
    quality(
        "--formats A,B",
        "Choose only among these formats; * stands for any characters.",
        Many,
        values=completions.format_lists,
    ),
    quality("--set REGEX=FORMAT", "Fix the format of tensors whose names match. The last match wins.", Many),
    quality(
        "--pad MODE",
        "auto pads odd feed-forward widths where that pays, or off. Under --type off, else auto.",
        values=completions.auto_or_off,
    ),
    output(
        "--target TARGET", "The kind of artifact: gguf, roll, compressed-tensors or mlx.", values=completions.targets
    ),
    output("--pre-tokenizer NAME", "llama.cpp's name for how the tokenizer splits text."),
    output("--metadata KEY=VALUE", "Set a key in the header. For GGUF, int:5 or bool:true is typed.", Many),
    output("--split-size SIZE", "Write shards of at most this size, as 2GB."),
    LORA,
    REVISION,
    CONVERTER,
    roll("--axis N", "Halve tensors along this axis; by default the first.", int),
    roll("--depth N", "Try halving up to this many times; by default 1.", int),
    roll("--rank N", "The rank of factors; by default the best up to 32.", int),
    roll("--quantum-policy POLICY", "The circuit: off, force, or auto where it helps.", values=completions.policies),
    roll("--shots N", "Read the circuit out from this many samples.", int),
    roll("--seed N", "For signs, rotations and shots; by default 0.", int),
    roll("--carry MODE", "auto takes the config and the tokenizer along, or off.", values=completions.auto_or_off),
)
_BACKENDS = "auto, cpu, cuda, cudaq or qsharp. auto is cuda where that is faster."
_SIMULATORS = "For cudaq: qpp-cpu, nvidia or nvidia-fp64. For qsharp: sparse."
BACKEND = host("--backend BACKEND", _BACKENDS, str, "auto", completions.backends)
DEVICE = host("--device N", "Which GPU to use, from 0.", int)
TORCH_BACKEND = host(
    "--backend BACKEND", "Where the model runs: auto, cpu or cuda. auto is any GPU that torch has.", str, "auto"
)
SIMULATOR = roll("--simulator NAME", _SIMULATORS, values=completions.simulators)
THREADS = host("--threads N", "How many threads; by default, one a core.", int)
MEMORY = host("--memory SIZE", "The most memory to use, as 2GB; by default half of what is available.")
CLUSTER = host("--cluster ADDRESS", "A Dask scheduler to work on, as tcp://host:8786, or local.")
TIME_LIMIT = roll("--time-limit SECONDS", "Refuse a simulation that would take longer.", float, TIME_LIMIT_SECONDS)
RUNNING = BACKEND, DEVICE, THREADS, MEMORY, CLUSTER, SIMULATOR, TIME_LIMIT
EVERYWHERE = (
    output("--json", "Print one JSON document on standard output."),
    output("--quiet -q", "Print no progress, warnings or summary."),
)


class FlagValues(dict[str, Any]):
    """The values of a command's flags, which bear the names of the options' fields."""

    def _for(self, options: type) -> dict[str, Any]:
        return {field.name: self[field.name] for field in fields(options) if self.get(field.name) is not None}

    @property
    def budgets(self) -> "list[Budget]":
        from ..planning.budget import KINDS, Budget

        if self["context"] is not None and not self["fit"]:
            raise InputError("--context is for --fit; add that, as in --fit 8GB, or leave it out")
        context = {"fit": self["context"]}
        return [Budget(**{kind: text}, context=context.get(kind)) for kind in KINDS for text in self[kind] or ()]

    @property
    def lora(self) -> str | None:
        adapters: list[str] = self["lora"] or []
        if adapters[1:]:
            raise InputError("--lora is given more than once, and only one adapter is merged; combine them with peft")
        return next(iter(adapters), None)

    @property
    def planning(self) -> "PlanOptions":
        from ..planning.request import PlanOptions

        return replace(PlanOptions(**self._for(PlanOptions)), lora=self.lora)

    @property
    def running(self) -> "RunOptions":
        from ..execution.options import RunOptions

        return RunOptions(**self._for(RunOptions), own_process=True)
