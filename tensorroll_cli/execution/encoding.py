"""Gets every piece of a program into the unfinished file, but for those that an earlier run left there."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from itertools import groupby
from threading import Lock

import xxhash

from ..ir.ops import Emit
from ..planning.footprints import bookkeeping_bytes
from ..runtime.errors import TensorRollError
from ..runtime.jobs import Cluster, Resources
from ..runtime.journal import Section
from ..runtime.memory import Footprint
from ..runtime.observer import stage, warn
from ..runtime.parallel import largest
from .checksums import digest_of
from .footprints import footprint_of
from .piece_writer import Maker, PieceWriter
from .pieces import Piece, Trace
from .run_log import RunLog

_TASK_PIECES, _PREPARED_TASK_PIECES = 4, 32


class Encoding:
    def __init__(self, writer: PieceWriter, pieces: Sequence[Piece], log: RunLog, resources: Resources) -> None:
        self._writer, self._log, self._resources = writer, log, resources
        by_family = defaultdict(list)
        for piece in pieces:
            by_family[id(writer.families[piece.seq])].append(piece)
        self._families = list(by_family.values())
        needed = list(map(self._footprint, self._families))
        self._footprints = {piece.seq: one for own, one in zip(self._families, needed, strict=True) for piece in own}
        self._later = bookkeeping_bytes(len(writer.placement) // 2, len(pieces))

    def _footprint(self, pieces: Sequence[Piece]) -> Footprint:
        writer = self._writer
        ops = writer.families[pieces[0].seq]
        share = max(len(piece.rows) / writer.types[ops[piece.seq].outputs[0]].rows for piece in pieces)
        name = emit.tensor if isinstance(emit := ops[pieces[0].seq], Emit) else emit.outputs[0]
        return footprint_of(ops, writer.types, writer.schedule, writer.statistics, share, f"writing {name}")

    def check_memory(self) -> None:
        footprint = largest(list(self._footprints.values()))
        if workers := self._resources.cluster:
            workers.require(footprint)
        self._resources.memory.require(Footprint(0) if workers else footprint, self._later)

    def resume(self, kept: Section) -> None:
        """A piece is trusted only if the file still holds the bytes that the journal describes."""
        claimed = [piece for own in self._families for piece in own if piece.key in kept.done]
        traces = {piece: Trace.of(kept.done[piece.key]) for piece in claimed}
        intact = self._intact(traces)
        if len(intact) < len(claimed):
            spoilt = len(claimed) - len(intact)
            warn(f"{self._writer.files[0]}: {spoilt} pieces are not as they were left, and are redone")
        self._log.traces |= {piece: traces[piece] for piece in intact}
        self._log.resumed = len(intact)
        self._families = [left for own in self._families if (left := [one for one in own if one not in intact])]

    def _intact(self, traces: dict[Piece, Trace]) -> set[Piece]:
        def holds(piece: Piece) -> bool:
            found = digest_of(self._writer.files[piece.file], *piece.spans, kind=xxhash.xxh3_128)
            return found == traces[piece].steps[-1].digest

        found = self._resources.run_here("Rechecking", holds, list(traces), lambda piece: piece.bytes)
        return {piece for piece, held in zip(traces, found, strict=True) if held}

    @property
    def left(self) -> list[Piece]:
        return [piece for own in self._families for piece in own]

    def finish(self, label: str, kept: Section, written: Callable[[Piece], None] = lambda piece: None) -> None:
        """`written` hears of each piece once it can be read back."""
        if workers := self._resources.cluster:
            self._on_cluster(workers, label, kept)
            for piece in self.left:
                written(piece)
        else:
            self._here(label, kept, written)

    def _here(self, label: str, kept: Section, written: Callable[[Piece], None]) -> None:
        makers, lock = dict[int, tuple[Maker, int]](), Lock()

        def make(job: tuple[int, list[Piece]]) -> None:
            family, batch = job[0], [(piece, self._log.traces[piece]) for piece in job[1]]
            with lock:
                own = self._families[family]
                maker, left = makers.pop(family) if family in makers else (self._writer.maker(own), len(own))
                if left > len(batch):
                    makers[family] = maker, left - len(batch)
            try:
                maker(batch)
            except BaseException as error:
                # Each op goes through the pieces in turn, so the one at fault is the last of those that got furthest.
                blamed = max(reversed(batch), key=lambda one: -1 if one[1].running is None else one[1].running)[0]
                for piece, _ in batch:
                    self._log.stop(piece, error if piece == blamed and not isinstance(error, CancelledError) else None)
                raise
            for piece, trace in batch:
                kept.add(piece.key, trace.as_json())
                written(piece)

        def footprint(job: tuple[int, list[Piece]]) -> Footprint:
            return (one := self._footprints[job[1][0].seq])._replace(per_job=one.per_job * len(job[1]))

        room = self._resources.memory.room(largest(list(self._footprints.values())), 1, self._later)
        todo = [(family, batch) for family, own in enumerate(self._families) for batch in self._batches(own, room)]
        self._resources.run_here(
            label, make, todo, lambda job: sum(one.bytes for one in job[1]), footprint, self._later
        )

    def _batches(self, pieces: list[Piece], room: int) -> Iterator[list[Piece]]:
        """Neighbours in one output: one alone for cpu and, as far as memory allows, a whole matrix for a GPU."""
        for seq, same in groupby(pieces, key=lambda piece: piece.seq):
            own, footprint = list(same), self._footprints[seq]
            fitting = (room - footprint.shared) // max(2 * footprint.per_job, 1)
            each = max(min(self._writer.batch_pieces(own[0]), fitting), 1) if own[1:] else 1
            yield from (own[first : first + each] for first in range(0, len(own), each))

    def _on_cluster(self, workers: Cluster, label: str, kept: Section) -> None:
        """A task repeats its family's preparation, so where there is one it takes more pieces."""
        tasks = []
        for own in self._families:
            each = _PREPARED_TASK_PIECES if self._footprints[own[0].seq].shared else _TASK_PIECES
            tasks += [own[first : first + each] for first in range(0, len(own), each)]
        footprints = [self._footprints[task[0].seq] for task in tasks]
        with stage(label, sum(piece.bytes for task in tasks for piece in task)) as advance:
            for index, ((traces, error),) in workers.run(
                partial(self._writer.on_worker, workers.marks), [[task] for task in tasks], footprints
            ):
                self._log.traces |= zip(tasks[index], traces, strict=False)
                if error:
                    self._log.stop(tasks[index][len(traces) - 1], error)
                    raise error
                for piece, trace in zip(tasks[index], traces, strict=True):
                    kept.add(piece.key, trace.as_json())
                    advance(piece.bytes)
        written = {piece: self._log.traces[piece] for task in tasks for piece in task}
        if lost := len(written) - len(self._intact(written)):
            raise TensorRollError(
                f"{self._writer.files[0]}: {lost} pieces do not read back as the workers wrote them; the file system "
                "must let several hosts write parts of one file. Run again to redo them"
            )
