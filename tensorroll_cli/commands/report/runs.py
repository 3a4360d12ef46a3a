"""What ran where, from a record; for a program, only where each op is placed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from ...execution.record import Record
from ...runtime.sizes import show_duration
from ..summaries import counted
from .facts import Facts
from .markup import note, remark, table, tag, unknown

_REASONS = 8


def run_section(facts: Facts) -> list[Element]:
    if facts.record:
        return _recorded(facts.record)
    program = facts.program
    if not program:
        return [unknown(facts.no_run)]
    placed = Counter((op.op, backend) for op, backend in zip(program.ir.ops, program.placement, strict=False))
    rows = [(op, f"{count:,}", backend) for (op, backend), count in placed.items()]
    return [
        unknown("Nothing has run. This is where the ops are placed."),
        table(("op", "count", "back end"), rows, "<><"),
    ]


def _recorded(record: Record) -> list[Element]:
    times = defaultdict(list)
    for op in record.ops:
        times[op.op, op.state, op.backend, str((op.detail or {}).get("device", ""))].append(op.ms or 0)
    rows = [
        (op, f"{len(ms):,}", state, backend, device, f"{sum(ms):,.1f}" if state == "EXECUTED" else "")
        for (op, state, backend, device), ms in times.items()
    ]
    executed = sum(op.state == "EXECUTED" for op in record.ops)
    said = [
        f"{executed:,} of {counted(len(record.ops), 'op')} executed in {show_duration(record.seconds)} on "
        f"{counted(record.threads, 'thread')}, by tensorroll {record.tensorroll}. Times are summed over threads.",
        record.simulated_blocks and f"{counted(record.simulated_blocks, 'block')} went through a simulator.",
        record.resumed_pieces and f"{counted(record.resumed_pieces, 'piece')} came from an earlier run.",
    ]
    reasons = Counter(f"{op.state}: {op.reason}" for op in record.ops if op.reason)
    failed_first = sorted(reasons, key=lambda reason: (not reason.startswith("FAILED"), -reasons[reason]))
    workers = [(worker.name, f"{worker.pieces:,}", ", ".join(worker.devices)) for worker in record.workers or ()]
    files = [(file.path, f"{file.bytes:,}", file.sha256) for file in record.artifacts]
    tables: list[tuple[Sequence[str], Sequence[Sequence[str]], str]] = [
        (("op", "count", "state", "back end", "device", "ms"), rows, "<><<<>"),
        (("worker", "pieces", "devices"), workers, "<><"),
        (("file", "bytes", "SHA-256"), files, "<><"),
    ]
    return [
        *([note(f"The run failed: {record.error}")] if record.error else []),
        remark(" ".join(sentence for sentence in said if sentence)),
        *(tag("div", table(titles, body, align), class_="scroll") for titles, body, align in tables if body),
        *(remark(f"{counted(reasons[reason], 'op')} {reason}") for reason in failed_first[:_REASONS]),
    ]
