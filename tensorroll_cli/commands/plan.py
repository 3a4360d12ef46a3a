from typing import Annotated

from ..runtime.sizes import TIME_LIMIT_SECONDS
from . import options as flag
from .terminal import terminal

EXAMPLES = (
    "tensorroll plan openai-community/gpt2 --bits 5 -o plan.json",
    "tensorroll plan MODEL --size 90MB --set 'embed_tokens=Q8_0' -o plan.json",
)


def plan(
    model: flag.Model,
    output: Annotated[str, flag.output("--output", "-o", metavar="PLAN", help="The plan to write, as JSON.")],
    size: flag.Sizes = None,
    bits: flag.Bits = None,
    type: flag.Types = None,
    target: flag.Target = None,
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
    """Measure a checkpoint and choose each tensor's format.

    Give one of --size, --bits and --type, or several with {budget} in PLAN. `inspect` shows the choices and the
    reasons; the plan may be edited before `build-ir` or `run`.
    """
    with terminal(json, quiet) as shown:
        from ..api.plan import write_plans
        from ..planning.request import output_paths
        from .results import PlanResult, PlanSummary
        from .summaries import plan_lines, plan_shares

        budgets = flag.budgets(size, bits, type)
        paths = output_paths(output, budgets)
        options = flag.plan_options(locals())
        running = flag.run_options(locals())
        summaries, lines = [], []
        for path, made in zip(paths, write_plans(model, output, budgets, options, running), strict=True):
            sizes = made.model_dump(include={"target", "budget", "budget_bytes", "bytes", "weights", "estimated_kl"})
            summaries.append(PlanSummary(path=str(path), **sizes, formats=plan_shares(made)))
            lines += plan_lines(path, made)
        shown.show(PlanResult(plans=tuple(summaries)).model_dump(mode="json"), lines)
