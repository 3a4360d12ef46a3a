"""Arguments and flags that several commands share."""

from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from . import completions

if TYPE_CHECKING:
    from ..execution.options import RunOptions
    from ..planning.request import Budget, PlanOptions

PANELS = "Budget", "Quality", "Output", "Host", "Roll container and simulators"
budget, quality, output, host, roll = (partial(Option, rich_help_panel=panel) for panel in PANELS)

Model = Annotated[str, Argument(metavar="MODEL", help="A .safetensors file, a folder or a Hugging Face id.")]
ModelOverride = Annotated[
    str | None, Option("--model", metavar="MODEL", help="The checkpoint, if it is not where the document says.")
]
ArtifactPath = Annotated[
    str, output("--output", "-o", metavar="OUT", help="The file or folder to write. Its record goes to OUT.run.json.")
]

Sizes = Annotated[
    list[str] | None, budget("--size", metavar="SIZE", help="The most the file may take, as 90MB or 1.5GiB.")
]
Bits = Annotated[list[str] | None, budget("--bits", metavar="BITS", help="The file's bits for each weight.")]
Types = Annotated[
    list[str] | None,
    budget("--type", metavar="FORMAT", autocompletion=completions.formats, help="One format for every matrix."),
]

Target = Annotated[
    str | None,
    output(
        "--target",
        metavar="TARGET",
        autocompletion=completions.targets,
        help="The kind of artifact: gguf, roll or compressed-tensors.",
    ),
]
Formats = Annotated[
    list[str] | None,
    quality(
        "--formats", metavar="A,B", autocompletion=completions.format_lists, help="Choose only among these formats."
    ),
]
Settings = Annotated[
    list[str] | None,
    quality("--set", metavar="REGEX=FORMAT", help="Fix the format of matching source tensors. The last match wins."),
]
Revision = Annotated[str | None, Option("--revision", metavar="REV", help="A Hub branch, tag or commit.")]
PreTokenizer = Annotated[
    str | None, output("--pre-tokenizer", metavar="NAME", help="llama.cpp's name for how the tokenizer splits text.")
]
Metadata = Annotated[
    list[str] | None,
    output("--metadata", metavar="KEY=VALUE", help="Set a key in the header. For GGUF, int:5 or bool:true is typed."),
]
SplitSize = Annotated[
    str | None, output("--split-size", metavar="SIZE", help="Write shards of at most this size, as 2GB.")
]
Stats = Annotated[
    Path | None,
    quality("--stats", metavar="STATS", help="Statistics from `calibrate`: a better mix, and error feedback."),
]
Imatrix = Annotated[Path | None, quality("--imatrix", metavar="FILE", help="An importance matrix from llama-imatrix.")]
Axis = Annotated[int | None, roll("--axis", metavar="N", help="Halve tensors along this axis; by default the first.")]
Depth = Annotated[int | None, roll("--depth", metavar="N", help="Try halving up to this many times; by default 1.")]
Rank = Annotated[int | None, roll("--rank", metavar="N", help="The rank of factors; by default the best up to 32.")]
QuantumPolicy = Annotated[
    str | None,
    roll(
        "--quantum-policy",
        metavar="POLICY",
        autocompletion=completions.policies,
        help="The circuit is off, auto (where it measures better) or force.",
    ),
]
Shots = Annotated[int | None, roll("--shots", metavar="N", help="Read the circuit out from this many samples.")]
Seed = Annotated[int | None, roll("--seed", metavar="N", help="For signs, rotations and shots; by default 0.")]
Calibrate = Annotated[bool, quality("--calibrate", help="Calibrate first, on text that the model writes itself.")]
CalibrationText = Annotated[Path | None, quality("--text", metavar="FILE", help="Calibrate on this UTF-8 text.")]

Backend = Annotated[
    str,
    host(
        "--backend",
        metavar="BACKEND",
        autocompletion=completions.backends,
        help="auto, cpu, cuda, cudaq or qsharp. auto is cuda where that works.",
    ),
]
Device = Annotated[int | None, host("--device", metavar="N", help="Which GPU to use, from 0.")]
Simulator = Annotated[
    str | None,
    roll(
        "--simulator",
        metavar="NAME",
        autocompletion=completions.simulators,
        help="For cudaq: qpp-cpu, nvidia or nvidia-fp64. For qsharp: sparse.",
    ),
]
TimeLimit = Annotated[
    float, roll("--time-limit", metavar="SECONDS", help="Refuse a simulation that is estimated to take longer.")
]
Threads = Annotated[int | None, host("--threads", metavar="N", help="How many threads; by default, one a core.")]

Memory = Annotated[
    str | None,
    host("--memory", metavar="SIZE", help="The most memory to use, as 2GB; by default half of what is available."),
]
Cluster = Annotated[
    str | None,
    host("--cluster", metavar="ADDRESS", help="A Dask scheduler to work on, as tcp://host:8786, or local."),
]
Json = Annotated[bool, output("--json", help="Print one JSON document on standard output.")]
Quiet = Annotated[bool, output("--quiet", "-q", help="Print no progress, warnings or summary.")]


def budgets(sizes: list[str] | None, bits: list[str] | None, types: list[str] | None) -> "list[Budget]":
    from ..planning.request import Budget

    return [
        *(Budget(size=text) for text in sizes or ()),
        *(Budget(bits=text) for text in bits or ()),
        *(Budget(type=text) for text in types or ()),
    ]


def _given(kind: type, flags: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: flags[field.name] for field in fields(kind) if flags.get(field.name) is not None}


def plan_options(flags: Mapping[str, Any]) -> "PlanOptions":
    """`flags` are a command's arguments, which bear the names of the fields."""
    from ..planning.request import PlanOptions

    return PlanOptions(**_given(PlanOptions, flags))


def run_options(flags: Mapping[str, Any]) -> "RunOptions":
    from ..execution.options import RunOptions

    return RunOptions(**_given(RunOptions, flags), own_process=True)
