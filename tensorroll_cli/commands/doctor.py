import json
from dataclasses import replace

from ..runtime.errors import UnavailableError
from ..runtime.sizes import show_size
from . import completions, flags
from .terminal import Terminal, table

EXAMPLES = ("tensorroll doctor --require cuda -o report.json", "tensorroll doctor --json")
_REQUIRE = flags.host("--require BACKEND", "Exit with 3 unless it works.", flags.Many, values=completions.backends)
_OUT = flags.output("--output -o REPORT", "Also write it as JSON.")
FLAGS = _REQUIRE, _OUT, flags.FORCE, flags.DEVICE, flags.SIMULATOR


def doctor(
    terminal: Terminal,
    require: list[str] | None,
    output: str | None,
    device: int | None,
    simulator: str | None,
    force: bool,
) -> None:
    """Find out what this host can do, by doing it."""
    from ..api.doctor import examine
    from ..execution.options import RunOptions
    from ..runtime.documents import check_document_output
    from ..runtime.files import file_named

    settings = replace(RunOptions(device=device).settings, simulator=RunOptions(simulator=simulator).simulator)
    if output:
        check_document_output(file_named(output), [], force)
    report = examine(require or (), settings)
    if output:
        report.write(output, force)
    probes = []
    for probe in (*report.backends, *report.tools):
        state = "ok" if probe.ok else "unavailable"
        probes.append((probe.name, "installed" if probe.tried is False else state, probe.detail))
    lines = [
        ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        f"{report.platform}: {report.cores} cores, {show_size(report.memory_bytes)} of memory",
        f"instruction sets: {', '.join(report.instruction_sets)}",
        "",
        *table(probes, "<<<"),
    ]
    terminal.show(json.loads(report.as_sealed_bytes()), lines)
    if report.unmet:
        raise UnavailableError("; ".join(probe.detail for probe in report.backends if probe.name in report.unmet))
