"""Executes a program: pieces, then checksums, then the artifact and its record take their places."""

import io
import math
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread

import xxhash

from .. import __version__
from ..backends import backend_spec
from ..backends.circuits.backend import SimulatorBackend
from ..backends.lazy import LazyBackend
from ..backends.protocol import Settings
from ..ir.circuits import trace_of
from ..ir.lowering import check_program, expected_sources
from ..ir.padding import zeros_added
from ..ir.program import Program, ProgramOutput
from ..ir.windowing import read_across
from ..ir.work import work_of
from ..models import Model
from ..runtime.errors import InputError, TensorRollError, UnavailableError, some
from ..runtime.files import check_space, explained, replacing, stamp, sync, write_at
from ..runtime.jobs import Jobs, Resources
from ..runtime.journal import Section
from ..runtime.observer import note
from ..runtime.sizes import rounded
from ..sources.scan import Chunks, check_unchanged
from ..sources.tensor import Tensor
from ..statistics import Statistics
from ..targets import target_named
from ..targets.shards import holds_weights
from .checksums import checksums
from .destination import Destination
from .output import Output
from .pending_pieces import PendingPieces
from .piece_writer import PieceWriter
from .pieces import list_pieces, make_schedule, subgraphs, with_long_rows_cut
from .record import FormatShare, Planned, Record, RecordedFile, failure_path, format_shares, record_path, without_paths
from .run_log import RunLog, failure_reason
from .trailing_hasher import TrailingHasher


class Run:
    """Making one checks the program and the memory. `execute` then writes the artifact and its record."""

    def __init__(
        self,
        program: Program,
        model: Model,
        output: Output,
        settings: Settings,
        resources: Resources,
        workers_choose_backend: bool = False,
        statistics: Statistics | None = None,
    ) -> None:
        """With `workers_choose_backend`, a cluster's workers may use better back ends than the program's.

        `statistics` are those that the program names, if they are open already.
        """
        manifest = program.manifest
        ops = manifest.ir.ops
        self._program, self._manifest, self._model, self._resources = program, manifest, model, resources
        self._output = output.path
        self._target = target_named(manifest.target)
        self._types = check_program(program, model)
        statistics = statistics or Statistics(model, manifest.ir.guide_files)
        types = with_long_rows_cut(ops, self._types)
        pieces = list_pieces(manifest, types)
        schedule = make_schedule(dict(enumerate(ops)), types, pieces, read_across(ops, types))
        self._gates = trace_of(ops, self._types) if backend_spec(manifest.backend).simulators else None
        if self._gates and resources.cluster:
            raise InputError(f"--cluster: {manifest.backend} simulates on this host only; leave it out")
        self._log = RunLog(manifest, self._types, pieces, schedule, self._gates)
        names = {manifest.backend, *manifest.placement}
        work = None
        if workers_choose_backend:
            names.add("auto")
            work = work_of(ops, self._types)
        self._backends = {name: LazyBackend(name, settings, work) for name in names}
        self._destination = Destination(manifest, output)
        self._files = self._destination.unfinished
        writer = PieceWriter(
            subgraphs(ops), manifest.placement, self._backends, types, schedule, model, statistics, self._files
        )
        self._pending = PendingPieces(writer, pieces, self._log, resources)
        self._pending.check_memory()
        self._started = time.perf_counter()

    def execute(self, planned: Planned | None = None) -> Record:
        program = xxhash.xxh3_128_hexdigest(self._manifest.as_bytes())
        facts = {"the plan": program, "the back end": self._manifest.backend}
        section = self._resources.section(self._target.activity, facts)
        outputs = *self._destination.finished, record_path(self._output)
        if section.done.get("finished") == list(map(stamp, outputs)):
            return Record.read(outputs[-1])
        record = self._attempt(section, planned)
        section.add("finished", list(map(stamp, outputs)))
        return record

    def _attempt(self, section: Section, planned: Planned | None) -> Record:
        # The record is staged first and lands last, so it never describes a file that is not there.
        with replacing(record_path(self._output)) as record_file:
            try:
                self._open_backends()
                self._check_time()
                with self._destination.filling(afresh=not section.done):
                    record = self._record(self._write(section)).model_copy(update={"planned": planned})
                    write_at(record_file, record.as_bytes(), 0)
            except BaseException as error:
                with suppress(OSError, TensorRollError):  # A full disk may not hold this either.
                    self._record(error=failure_reason(error)).write(failure_path(self._output))
                if isinstance(error, OSError):
                    raise explained(error, self._output) from error
                raise
        failure_path(self._output).unlink(missing_ok=True)
        return record

    def _open_backends(self) -> None:
        manifest = self._manifest
        present = self._program.sources
        expected = expected_sources(manifest, self._types)
        try:
            for backend in () if self._resources.cluster else self._backends.values():
                _ = backend.opened
            # The installed kernels are the ones that get compiled, so edits to the program's would be lost.
            if backend_spec(manifest.backend).source and _of_another_release(present, expected):
                note("the program's kernel sources are another release's, so this release's are compiled instead")
            elif wrong := [name for name, text in expected.items() if present.get(name) != text]:
                raise UnavailableError(f"{some(wrong)}: missing, or not what this release writes; run `lower` again")
        except UnavailableError:
            check = backend_spec(manifest.backend).check_source

            def state(name: str) -> str:
                if name not in present:
                    return "missing"
                if check:
                    return f"present, {check(present[name])}"
                as_written = expected.get(name, present[name]) == present[name]
                return "present, not run" if as_written else "present, but not what this release writes"

            names = list(manifest.sources)
            states = self._resources.run_here("Compiling", state, names, lambda name: len(present.get(name, "")))
            self._log.source_states = dict(zip(names, states, strict=True))
            raise
        except TensorRollError as error:  # The device is there, but full or lost, so the first op placed on it fails.
            if manifest.backend in manifest.placement:
                self._log.failures[manifest.placement.index(manifest.backend)] = failure_reason(error)
            raise

    def _check_time(self) -> None:
        backend = self._backends[self._manifest.backend].backend
        circuits = [circuit for circuit in self._gates.circuits if circuit.blocks] if self._gates else []
        if circuits and isinstance(backend, SimulatorBackend):
            fewer = "fewer shots, " if any(circuit.shots for circuit in circuits) else ""
            backend.check_time(
                circuits,
                f"use {fewer}more cores or fewer QUANTUM-ENCODED tensors; or use --backend cpu, whose butterfly "
                f"computes the same gates, and check the container with `verify --backend {backend.name} --blocks 32`",
            )

    def _write(self, section: Section) -> tuple[RecordedFile, ...]:
        manifest = self._manifest
        check_space(self._output, manifest.bytes)
        unchanged = Jobs[tuple[Tensor, Chunks]](
            "Comparing", _check_twin, key=lambda job: f"twin {job[0].name}", size=lambda job: job[0].bytes
        )
        twins = [(self._model.tensor(name), chunks) for name, chunks in manifest.ir.merged.items()]
        unchanged.run(twins, section, self._resources)
        for index, file in enumerate(self._program.files):
            with self._destination.opened(index) as descriptor:
                os.ftruncate(descriptor, file.bytes)
        section.data = self._destination.root
        self._pending.resume(section)
        files = [(path, file.bytes) for path, file in zip(self._files, self._program.files, strict=True)]
        if self._target.checksummed:
            # A file's digest starts with its header, which holds the tensors' digests.
            self._pending.write_all(self._target.activity, section)
            self._seal(section)
            digests = checksums([(path, range(size)) for path, size in files], self._resources)
        else:
            self._write_headers({})
            with TrailingHasher(files, self._pending.left) as hasher:
                self._pending.write_all(self._target.activity, section, hasher.written)
                digests = hasher.digests()
        return tuple(
            RecordedFile(path=self._destination.label(index), bytes=size, sha256=digest.hex())
            for index, ((_, size), digest) in enumerate(zip(files, digests, strict=True))
        )

    def _stored_tensors(self) -> list[list[ProgramOutput]]:
        """The outputs that make up each tensor in the file: one, unless the target joins a tensor's parts."""
        parts = defaultdict(list)
        for output in self._manifest.outputs:
            parts[output.tensor if self._target.joins_parts else output.seq].append(output)
        return list(parts.values())

    def _seal(self, section: Section) -> None:
        """Writes the padding after each tensor, and then the headers with the tensors' checksums."""
        tensors = self._stored_tensors()
        spans = []
        for parts in tensors:
            file = parts[0].file or 0
            start = parts[0].offset
            size = sum(part.bytes for part in parts)
            padded_size = rounded(size, self._target.alignment)
            spans.append((self._files[file], range(start, start + padded_size)))
            if padded_size > size:
                with self._destination.opened(file) as descriptor:
                    write_at(descriptor, bytes(padded_size - size), start + size)
        Thread(target=_flush, args=(self._destination.root,), daemon=True).start()
        by_file = defaultdict(list)
        for parts, digest in zip(tensors, checksums(spans, self._resources, section), strict=True):
            by_file[parts[0].file or 0].append(digest)
            self._log.checksums |= {part.seq: digest.hex() for part in parts}
        self._write_headers(by_file)

    def _write_headers(self, digests: Mapping[int, Sequence[bytes]]) -> None:
        """`digests` has those of each file's tensors."""
        headers = io.BytesIO(self._program.header)
        for index, file in enumerate(self._program.files):
            header = headers.read(file.header_bytes)
            if not self._manifest.files or holds_weights(file.name):
                header = self._target.seal(header, digests.get(index, ()))
            with self._destination.opened(index) as descriptor:
                write_at(descriptor, header, 0)

    def _format_shares(self) -> dict[str, FormatShare]:
        """Zeros that were added as padding are not counted as weights."""
        ops = self._manifest.ir.ops
        zeros = zeros_added(ops, self._types)

        def weights(part: ProgramOutput) -> int:
            return math.prod(part.shape) - zeros.get(ops[part.seq].outputs[0], 0)

        return format_shares(
            (parts[-1].format, sum(map(weights, parts)), sum(part.bytes for part in parts))
            for parts in self._stored_tensors()
        )

    def _record(self, artifacts: tuple[RecordedFile, ...] = (), error: str | None = None) -> Record:
        manifest = self._manifest
        backend = self._backends[manifest.backend].backend
        return Record(
            tensorroll=__version__,
            target=manifest.target,
            source=without_paths(manifest.ir.source) if manifest.ir.source else None,
            backend=manifest.backend,
            threads=self._resources.threads,
            seconds=round(time.perf_counter() - self._started, 3),
            error=error,
            artifacts=artifacts,
            formats=self._format_shares() if artifacts else {},
            trace=self._gates,
            simulated_blocks=sum(backend.simulated) if isinstance(backend, SimulatorBackend) else None,
            resumed_pieces=self._log.resumed or None,
            workers=self._log.workers() or None,
            ops=self._log.ops(error),
        )


def _of_another_release(present: Mapping[str, str], expected: Mapping[str, str]) -> bool:
    """The first line of each source names the kernels that it was written from."""
    theirs, ours = ({text.partition("\n")[0] for text in texts.values()} for texts in (present, expected))
    return len(theirs) == 1 and theirs != ours and theirs.pop().startswith("// Written by tensorroll")


def _check_twin(job: tuple[Tensor, Chunks]) -> None:
    check_unchanged(*job)


def _flush(path: Path) -> None:
    """A head start on the flush that ends the run, which reports any fault."""
    with suppress(OSError):
        sync(path)
