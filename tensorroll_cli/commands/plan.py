from . import flags
from .flags import FlagValues
from .terminal import Terminal

EXAMPLES = (
    "tensorroll plan openai-community/gpt2 --bits 5 -o plan.json",
    "tensorroll plan MODEL --size 90MB --set 'embed_tokens=Q8_0' -o plan.json",
)
_OUT = flags.output("--output -o PLAN", "The plan to write, as JSON.", str, flags.REQUIRED)
FLAGS = flags.MODEL, _OUT, flags.FORCE, *flags.PLANNING, *flags.RUNNING


def plan(terminal: Terminal, given: FlagValues, model: str, output: str) -> None:
    """Measure a checkpoint and choose each tensor's format.

    Give one budget, or several with {budget} in PLAN. `inspect` shows the choices and the
    reasons; the plan may be edited before `build-ir` or `run`.
    """
    from ..api.plan import write_plans
    from ..planning.budget import output_paths
    from .results import PlanResult, PlanSummary
    from .summaries import plan_lines
    from .views import view_of

    budgets = given.budgets
    paths = output_paths(output, budgets)
    summaries, lines = [], []
    for path, document in zip(paths, write_plans(model, output, budgets, given.planning, given.running), strict=True):
        facts = document.model_dump(include={"target", "budget", "budget_bytes", "bytes", "weights", "estimated_kl"})
        facts |= {"overhead": document.overhead, "measured_kl": document.measured_kl}
        formats = view_of(document.target).plan_shares(document)
        summaries.append(PlanSummary(path=str(path), **facts, formats=formats))
        lines += plan_lines(path, document)
    terminal.show(PlanResult(plans=tuple(summaries)).model_dump(mode="json"), lines)
