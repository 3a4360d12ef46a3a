from dataclasses import replace
from typing import Annotated

from typer import Option

from ..runtime.errors import UnavailableError
from ..runtime.sizes import show_size
from . import completions
from . import options as flag
from .terminal import table, terminal

EXAMPLES = ("tensorroll doctor --require cuda -o report.json", "tensorroll doctor --json")


def doctor(
    require: Annotated[
        list[str] | None,
        Option(
            "--require",
            metavar="BACKEND",
            autocompletion=completions.backends,
            help="Exit with 3 unless this back end works.",
        ),
    ] = None,
    output: Annotated[
        str | None, flag.output("--output", "-o", metavar="REPORT", help="Also write it as JSON.")
    ] = None,
    device: flag.Device = None,
    simulator: flag.Simulator = None,
    json: flag.Json = False,
    quiet: flag.Quiet = False,
) -> None:
    """Find out what this host can do, by doing it."""
    with terminal(json, quiet) as shown:
        from ..api.doctor import examine
        from ..execution.options import RunOptions
        from ..runtime.files import check_document_output, file_named

        report = examine(
            require or (),
            replace(RunOptions(device=device).settings, simulator=RunOptions(simulator=simulator).simulator),
        )
        if output:
            check_document_output(file_named(output), [])
            report.write(output)
        probes = [
            (one.name, "ok" if one.ok else "unavailable", one.detail) for one in (*report.backends, *report.tools)
        ]
        lines = [
            ", ".join(f"{name} {version}" for name, version in report.versions.items()),
            f"{report.platform}: {report.cores} cores, {show_size(report.memory_bytes)} of memory",
            f"instruction sets: {', '.join(report.instruction_sets)}",
            "",
            *table(probes, "<<<"),
        ]
        shown.show(report.as_json(), lines)
        if report.unmet:
            raise UnavailableError("; ".join(one.detail for one in report.backends if one.name in report.unmet))
