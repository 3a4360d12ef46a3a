"""Executes a program: pieces, then checksums, then the artifact and its record take their places."""

import errno
import math
import os
import shutil
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from .. import __version__
from ..backends import kind_of, open_backend
from ..backends.circuits.backend import SimulatorBackend
from ..backends.protocol import Backend, Settings
from ..checkpoint import Checkpoint
from ..checkpoint.scan import check_unchanged
from ..errors import TensorRollError, UnavailableError, some
from ..files import replacing, write_at
from ..formats.codes import rounded
from ..ir.circuits import trace_of
from ..ir.lowering import check_program, expected_sources
from ..ir.program import Program
from ..parallel import run_jobs, usable_cores
from ..planning.guides import Guides
from ..targets import RESTORED, target_named
from .checksums import checksums, sha256_of
from .evaluator import Evaluator
from .ledger import Ledger
from .operations import Operations
from .pieces import Piece, list_pieces, make_schedule
from .record import Artifact, Record, failure_path, format_shares, record_path


def cause(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return str(error.strerror if isinstance(error, OSError) and error.strerror else error) or type(error).__name__


class Run:
    def __init__(
        self, program: Program, checkpoint: Checkpoint, output: Path, settings: Settings, threads: int | None
    ) -> None:
        self._program, self._manifest, self._checkpoint, self._output = program, program.manifest, checkpoint, output
        self._settings, self._threads = settings, threads or usable_cores()
        self._types = check_program(program, checkpoint)
        self._guides = Guides(checkpoint, self._manifest.ir.guide_files)
        self._pieces = list_pieces(self._manifest, self._types)
        self._schedule = make_schedule(self._manifest.ir.ops, self._types, self._pieces)
        simulated = kind_of(self._manifest.backend).simulators
        self._gates = trace_of(self._manifest.ir.ops, self._types) if simulated else None
        self._ledger = Ledger(self._manifest, self._types, self._pieces, self._schedule, self._gates)
        self._backends: dict[str, Backend] = {}
        self._started = time.perf_counter()

    def execute(self) -> Record:
        # The record is staged first and lands last, so it never describes a file that is not there.
        with replacing(record_path(self._output)) as record_file:
            try:
                self._open_backends()
                self._check_time()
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

    def _open_backends(self) -> None:
        manifest, present = self._manifest, self._program.sources
        expected = expected_sources(manifest, self._types)
        try:
            for name in {manifest.backend, *manifest.placement}:
                self._backends[name] = open_backend(name, self._settings)
            # The installed kernels are the ones that get compiled, so the program's must be the same.
            if wrong := [name for name, text in expected.items() if present.get(name) != text]:
                raise UnavailableError(f"{some(wrong)}: missing, or not what this release writes; run `lower` again")
        except UnavailableError:
            check = kind_of(manifest.backend).check_source

            def state(name: str) -> str:
                if name not in present:
                    return "missing"
                if check:
                    return f"present, {check(present[name])}"
                as_written = expected.get(name, present[name]) == present[name]
                return "present, not run" if as_written else "present, but not what this release writes"

            names = list(manifest.sources)
            states = run_jobs("Compiling", state, names, lambda name: len(present.get(name, "")), self._threads)
            self._ledger.source_states = dict(zip(names, states, strict=True))
            raise
        except TensorRollError as error:  # The device is there, but full or lost, so the first op placed on it fails.
            if manifest.backend in manifest.placement:
                self._ledger.failures[manifest.placement.index(manifest.backend)] = str(error)
            raise

    def _check_time(self) -> None:
        backend = self._backends[self._manifest.backend]
        circuits = [one for one in self._gates.circuits if one.blocks] if self._gates else []
        if circuits and isinstance(backend, SimulatorBackend):
            fewer = "fewer shots, " * any(one.shots for one in circuits)
            backend.check_time(
                circuits,
                f"use {fewer}more cores or fewer QUANTUM-ENCODED tensors; or use --backend cpu, whose butterfly "
                f"computes the same gates, and check the container with `verify --backend {backend.name} --blocks 32`",
            )

    def _write(self, file: int) -> Artifact:
        manifest = self._manifest
        if (free := shutil.disk_usage(self._output.parent).free) < manifest.bytes:
            raise OSError(errno.ENOSPC, f"it needs {manifest.bytes:,} bytes, and the disk has {free:,} free")
        for name, chunks in manifest.ir.merged.items():
            check_unchanged(self._checkpoint.tensor(name), chunks)
        os.ftruncate(file, manifest.bytes)
        placed = [self._backends[name] for name in manifest.placement]
        operations = Operations(self._types, self._checkpoint, self._guides, self._schedule.evaluations)
        evaluator = Evaluator(manifest.ir.ops, placed, self._types, self._schedule, operations)

        def make(piece: Piece) -> None:
            trace = self._ledger.traces[piece]
            try:
                values = evaluator.rows(manifest.ir.ops[piece.output.seq].outputs[0], piece.rows, trace)
                write_at(file, values.reshape(-1).view(np.uint8).data, piece.offset)
            except CancelledError:
                raise
            except BaseException as error:
                self._ledger.failures[piece.output.seq if trace.running is None else trace.running] = cause(error)
                raise

        run_jobs(
            "Restoring" if manifest.target == RESTORED else "Encoding",
            make,
            self._pieces,
            lambda piece: piece.bytes,
            self._threads,
        )

        with ThreadPoolExecutor(1) as background:
            flushed = background.submit(os.fsync, file)
            target = target_named(manifest.target)
            spans = [range(out.offset, out.offset + rounded(out.bytes, target.alignment)) for out in manifest.outputs]
            digests = checksums(file, spans, self._threads) if manifest.target != RESTORED else []
            write_at(file, target.seal(self._program.header, digests), 0)
            whole = sha256_of(file, range(manifest.bytes))
            flushed.result()
        self._ledger.checksums = {out.seq: digest.hex() for out, digest in zip(manifest.outputs, digests, strict=False)}
        return Artifact(path=self._output.name, bytes=manifest.bytes, sha256=whole.hex())

    def _record(self, artifact: Artifact | None = None, error: str | None = None) -> Record:
        manifest, backend = self._manifest, self._backends.get(self._manifest.backend)
        stored = [(output.format, math.prod(output.shape), output.bytes) for output in manifest.outputs]
        return Record(
            tensorroll=__version__,
            target=manifest.target,
            source=manifest.ir.source,
            backend=manifest.backend,
            threads=self._threads,
            seconds=round(time.perf_counter() - self._started, 3),
            error=error,
            artifacts=(artifact,) if artifact else (),
            formats=format_shares(stored) if artifact else {},
            trace=self._gates,
            simulated_blocks=sum(backend.simulated) if isinstance(backend, SimulatorBackend) else None,
            ops=self._ledger.ops(self._backends, error),
        )
