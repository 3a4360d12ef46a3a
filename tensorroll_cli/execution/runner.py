"""Executes a program: pieces, then checksums, then the artifact and its record take their places."""

import errno
import math
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from .. import __version__
from ..backends import open_backend
from ..backends.protocol import Backend
from ..checkpoint import Checkpoint
from ..checkpoint.scan import check_unchanged
from ..errors import TensorRollError
from ..files import replacing, write_at
from ..ir.lowering import check_program
from ..ir.program import Program
from ..parallel import run_jobs, usable_cores
from ..planning.guides import Guides
from ..targets import target_named
from .checksums import checksums, sha256_of
from .ledger import Ledger
from .pieces import Evaluator, Piece, Preparations, list_pieces, times_needed
from .record import Artifact, Record, failure_path, format_shares, record_path


def cause(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return str(error.strerror if isinstance(error, OSError) and error.strerror else error) or type(error).__name__


class Run:
    def __init__(self, program: Program, checkpoint: Checkpoint, output: Path, threads: int | None) -> None:
        self._program, self._manifest, self._checkpoint, self._output = program, program.manifest, checkpoint, output
        self._threads = threads or usable_cores()
        self._types = check_program(program, checkpoint)
        self._guides = Guides(checkpoint, self._manifest.ir.guide_files)
        self._pieces = list_pieces(self._manifest, self._types)
        self._ledger = Ledger(self._manifest, self._pieces)
        self._backends: dict[str, Backend] = {}
        self._started = time.perf_counter()

    def execute(self) -> Record:
        # The record is staged first and lands last, so it never describes a file that is not there.
        with replacing(record_path(self._output)) as record_file:
            try:
                self._backends = {
                    name: open_backend(name) for name in {self._manifest.backend, *self._manifest.placement}
                }
                with replacing(self._output) as file:
                    record = self._record(artifact=self._write(file))
                    write_at(record_file, record.as_bytes(), 0)
                    record_path(self._output).unlink(missing_ok=True)
            except BaseException as error:
                with suppress(OSError):  # A full disk may not hold this either.
                    self._record(error=cause(error)).write(failure_path(self._output))
                if isinstance(error, OSError):
                    remedy = "free some space, or " if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
                    message = f"{error.filename or self._output}: {cause(error)}; {remedy}check the path and run again"
                    raise TensorRollError(message) from error
                raise
        failure_path(self._output).unlink(missing_ok=True)
        return record

    def _write(self, file: int) -> Artifact:
        manifest = self._manifest
        if (free := shutil.disk_usage(self._output.parent).free) < manifest.bytes:
            raise OSError(errno.ENOSPC, f"it needs {manifest.bytes:,} bytes, and the disk has {free:,} free")
        for name, chunks in manifest.ir.merged.items():
            check_unchanged(self._checkpoint.tensor(name), chunks)
        os.ftruncate(file, manifest.bytes)
        placed = [self._backends[name] for name in manifest.placement]
        preparations = Preparations(self._guides, times_needed(manifest.ir.ops, self._pieces))
        evaluator = Evaluator(manifest.ir.ops, placed, self._types, self._checkpoint, preparations)

        def make(piece: Piece) -> None:
            trace = self._ledger.traces[piece.offset]
            try:
                values = evaluator.rows(manifest.ir.ops[piece.output.seq].outputs[0], piece.rows, trace)
                write_at(file, values.data, piece.offset)
            except BaseException as error:
                self._ledger.failures[piece.output.seq if trace.running is None else trace.running] = cause(error)
                raise

        def size(piece: Piece) -> int:
            return piece.output.bytes * len(piece.rows) // math.prod(piece.output.shape[:-1])

        run_jobs("Encoding", make, self._pieces, size, self._threads)

        with ThreadPoolExecutor(1) as background:
            flushed = background.submit(os.fsync, file)
            starts = [output.offset for output in manifest.outputs]
            digests = checksums(file, list(map(range, starts, [*starts[1:], manifest.bytes])), self._threads)
            write_at(file, target_named(manifest.ir.target).seal(self._program.header, digests), 0)
            whole = sha256_of(file, range(manifest.bytes))
            flushed.result()
        self._ledger.checksums = {out.seq: digest.hex() for out, digest in zip(manifest.outputs, digests, strict=True)}
        return Artifact(path=self._output.name, bytes=manifest.bytes, sha256=whole.hex())

    def _record(self, artifact: Artifact | None = None, error: str | None = None) -> Record:
        manifest = self._manifest
        stored = [(output.format, math.prod(output.shape), output.bytes) for output in manifest.outputs]
        return Record(
            tensorroll=__version__,
            target=manifest.ir.target,
            source=manifest.ir.source,
            backend=manifest.backend,
            threads=self._threads,
            seconds=round(time.perf_counter() - self._started, 3),
            error=error,
            artifacts=(artifact,) if artifact else (),
            formats=format_shares(stored) if artifact else {},
            ops=self._ledger.ops(self._backends, error),
        )
