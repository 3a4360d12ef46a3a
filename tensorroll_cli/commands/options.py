"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import completions

if TYPE_CHECKING:
    from ..planning.request import Budget

Model = Annotated[str, Argument(metavar="MODEL", help="A .safetensors file, a folder or a Hugging Face id.")]
ModelOverride = Annotated[
    str | None, Option("--model", metavar="MODEL", help="The checkpoint, if it is not where the document says.")
]
ArtifactPath = Annotated[
    str, Option("--output", "-o", metavar="OUT", help="The file or folder to write. Its record goes to OUT.run.json.")
]

Sizes = Annotated[
    list[str] | None, Option("--size", metavar="SIZE", help="Budget: the most the file may take, as 90MB or 1.5GiB.")
]
Bits = Annotated[list[str] | None, Option("--bits", metavar="BITS", help="Budget: the file's bits for each weight.")]
Types = Annotated[
    list[str] | None,
    Option("--type", metavar="FORMAT", autocompletion=completions.formats, help="Budget: one format for every matrix."),
]

Target = Annotated[
    str | None,
    Option(
        "--target",
        metavar="TARGET",
        autocompletion=completions.targets,
        help="The kind of artifact: gguf, roll or compressed-tensors.",
    ),
]
Formats = Annotated[
    list[str] | None,
    Option(
        "--formats", metavar="A,B", autocompletion=completions.format_lists, help="Choose only among these formats."
    ),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="REGEX=FORMAT", help="Fix the format of matching source tensors. The last match wins."),
]
Revision = Annotated[str | None, Option("--revision", metavar="REV", help="A Hub branch, tag or commit.")]
PreTokenizer = Annotated[
    str | None, Option("--pre-tokenizer", metavar="NAME", help="llama.cpp's name for how the tokenizer splits text.")
]
Metadata = Annotated[
    list[str] | None,
    Option("--metadata", metavar="KEY=VALUE", help="Set a key in the header. For GGUF, int:5 or bool:true is typed."),
]
SplitSize = Annotated[
    str | None, Option("--split-size", metavar="SIZE", help="Write shards of at most this size, as 2GB.")
]
Stats = Annotated[
    Path | None,
    Option("--stats", metavar="STATS", help="Statistics from `calibrate`: a better mix, and error feedback."),
]
Imatrix = Annotated[Path | None, Option("--imatrix", metavar="FILE", help="An importance matrix from llama-imatrix.")]
Axis = Annotated[
    int | None, Option("--axis", metavar="N", help="Roll: halve tensors along this axis; by default the first.")
]
Depth = Annotated[
    int | None, Option("--depth", metavar="N", help="Roll: try halving up to this many times; by default 1.")
]
Rank = Annotated[
    int | None, Option("--rank", metavar="N", help="Roll: the rank of factors; by default the best up to 32.")
]
QuantumPolicy = Annotated[
    str | None,
    Option(
        "--quantum-policy",
        metavar="POLICY",
        autocompletion=completions.policies,
        help="Roll: the circuit is off, auto (where it measures better) or force.",
    ),
]
Shots = Annotated[int | None, Option("--shots", metavar="N", help="Roll: read the circuit out from this many samples.")]
Seed = Annotated[int | None, Option("--seed", metavar="N", help="Roll: for signs, rotations and shots; by default 0.")]
Calibrate = Annotated[bool, Option("--calibrate", help="Calibrate first, on text that the model writes itself.")]
CalibrationText = Annotated[Path | None, Option("--text", metavar="FILE", help="Calibrate on this UTF-8 text.")]

Backend = Annotated[
    str,
    Option(
        "--backend",
        metavar="BACKEND",
        autocompletion=completions.backends,
        help="auto, cpu, cuda, cudaq or qsharp. auto is cuda where that works.",
    ),
]
Device = Annotated[int | None, Option("--device", metavar="N", help="Which GPU to use, from 0.")]
Simulator = Annotated[
    str | None,
    Option(
        "--simulator",
        metavar="NAME",
        autocompletion=completions.simulators,
        help="For cudaq: qpp-cpu, nvidia or nvidia-fp64. For qsharp: sparse.",
    ),
]
TimeLimit = Annotated[
    float, Option("--time-limit", metavar="SECONDS", help="Refuse a simulation that is estimated to take longer.")
]
Threads = Annotated[int | None, Option("--threads", metavar="N", help="How many threads; by default, one a core.")]

Memory = Annotated[
    str | None,
    Option("--memory", metavar="SIZE", help="The most memory to use, as 2GB; by default half of what is available."),
]
Cluster = Annotated[
    str | None,
    Option("--cluster", metavar="ADDRESS", help="A Dask scheduler to work on, as tcp://host:8786, or local."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print no progress, warnings or summary.")]


def budgets(sizes: list[str] | None, bits: list[str] | None, types: list[str] | None) -> "list[Budget]":
    from ..planning.request import Budget

    return [
        *(Budget(size=text) for text in sizes or ()),
        *(Budget(bits=text) for text in bits or ()),
        *(Budget(type=text) for text in types or ()),
    ]
