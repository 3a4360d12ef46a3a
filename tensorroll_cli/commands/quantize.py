from ..runtime.sizes import TIME_LIMIT_SECONDS
from . import options as flag
from .terminal import terminal

EXAMPLES = (
    "tensorroll quantize HuggingFaceTB/SmolLM2-135M-Instruct --size 90MB -o smol.gguf",
    "tensorroll quantize MODEL --stats model.stats --bits 4 --bits 5 -o 'model-{budget}.gguf'",
    "tensorroll quantize MODEL --target compressed-tensors --bits 5 --calibrate -o out/",
)


def quantize(
    model: flag.Model,
    output: flag.ArtifactPath,
    size: flag.Sizes = None,
    bits: flag.Bits = None,
    type: flag.Types = None,
    target: flag.Target = None,
    calibrate: flag.Calibrate = False,
    text: flag.CalibrationText = None,
    stats: flag.Stats = None,
    imatrix: flag.Imatrix = None,
    formats: flag.Formats = None,
    set: flag.Settings = None,
    revision: flag.Revision = None,
    pre_tokenizer: flag.PreTokenizer = None,
    metadata: flag.Metadata = None,
    split_size: flag.SplitSize = None,
    axis: flag.Axis = None,
    depth: flag.Depth = None,
    rank: flag.Rank = None,
    quantum_policy: flag.QuantumPolicy = None,
    shots: flag.Shots = None,
    seed: flag.Seed = None,
    backend: flag.Backend = "auto",
    device: flag.Device = None,
    simulator: flag.Simulator = None,
    time_limit: flag.TimeLimit = TIME_LIMIT_SECONDS,
    threads: flag.Threads = None,
    memory: flag.Memory = None,
    cluster: flag.Cluster = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Write the best model that fits a budget.

    Give one of --size, --bits and --type. Repeat them for a ladder of sizes from one measurement, with {budget} in OUT.
    An OUT that ends in .gguf is for llama.cpp; one that ends in .safetensors is a roll container, for any checkpoint.
    With --target compressed-tensors, OUT is a folder for vLLM and transformers.
    """
    with terminal(json, quiet) as shown:
        from ..api.quantize import quantize
        from ..planning.request import output_paths
        from .summaries import run_summary

        budgets = flag.budgets(size, bits, type)
        options = flag.plan_options(locals())
        running = flag.run_options(locals())
        records = quantize(model, output, budgets, options, running, calibrated=calibrate, text=text)
        shown.show(*run_summary(output_paths(output, budgets), records, shown.seconds))
