"""How a command runs, and what it holds while it does: its outputs, its memory and its cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from ..backends import backend_name, backend_spec, owner_of
from ..backends.protocol import Settings
from ..runtime import journal
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..runtime.journal import Facts
from ..runtime.memory import Memory
from ..runtime.parallel import usable_cores
from ..runtime.sizes import TIME_LIMIT_SECONDS, parse_size


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    backend: str = "auto"
    device: int | None = None
    """Which GPU. Naming one makes `auto` mean cuda."""
    threads: int | None = None
    """All usable cores if None."""
    simulator: str | None = None
    """Naming one makes `auto` mean the back end that has it."""
    time_limit: float = TIME_LIMIT_SECONDS
    """A simulation that is estimated to take more seconds than this is refused."""
    memory: str | int | None = None
    """The most that the process may have resident, as a size. By default, half of what is available."""
    cluster: str | None = None
    """A Dask scheduler's address, or `local`."""
    force: bool = False
    """Whether to replace an output that tensorroll did not write, or that has changed since."""
    own_process: bool = False
    """Whether the process is there for tensorroll alone, so that its allocator may be tuned, which is faster."""

    def __post_init__(self) -> None:
        name = backend_name(self.backend)
        if self.simulator is not None:
            owner = owner_of(self.simulator)
            if name not in ("auto", owner):
                raise InputError(
                    f"--simulator {self.simulator} is for --backend {owner}, not {name}; change one of them"
                )
            name = owner
        if not self.time_limit > 0:
            raise InputError(f"--time-limit {self.time_limit:g}: give a number of seconds above 0, or inf")
        if self.device is not None and self.device < 0:
            raise InputError(f"--device {self.device}: devices are numbered from 0")
        if self.device is not None and name == "cudaq":
            raise InputError("--device is for --backend cuda; pick CUDA-Q's GPU with CUDA_VISIBLE_DEVICES")
        if self.device is not None and name not in ("auto", "cuda"):
            raise InputError(f"--device picks a GPU, which --backend {name} does not use; leave one of them out")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"--threads {self.threads}: give 1 or more")
        if self.memory_bytes == 0:
            raise InputError(f"--memory {self.memory}: give a size with its unit, such as 2GB")
        if self.cluster is not None and not self.cluster.strip():
            raise InputError("--cluster is empty; give `local`, or an address like tcp://host:8786")
        if self.cluster and name != "auto" and backend_spec(name).simulators:
            raise InputError(f"--cluster: {name} simulates on this host only; leave one of them out")

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(str(self.memory))

    @property
    def settings(self) -> Settings:
        return Settings(self.device, self.simulator, self.threads, self.time_limit)

    def resources(self) -> Resources:
        """The cap counts from here on."""
        return Resources(self.threads or usable_cores(), Memory(self.memory_bytes, self.own_process))


@contextmanager
def working(
    running: RunOptions,
    inputs: Callable[[], Sequence[Path]],
    outputs: Sequence[Path] = (),
    asked: Facts | None = None,
    resources: Resources | None = None,
) -> Iterator[list[Resources]]:
    """Locks the outputs, opens a journal for each, and connects to any cluster.

    It gives one `Resources` for each output or, with no output, one that has no journal. `asked` is the flags that
    must be the same for an earlier run's work to be resumed.
    """
    resources = resources or running.resources()
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))  # Its last bits depend on how many threads it has.
        journals = [stack.enter_context(journal.keeping(output, inputs, asked or {})) for output in outputs]
        for other in journals[1:]:
            other.contents = journals[0].contents  # The first scans for all.
        if running.cluster:
            from .cluster import connected

            paths = [path.absolute() for path in inputs()]
            marks = [output_journal.mark.absolute() for output_journal in journals]
            cluster = connected(running.cluster, paths, marks, running.threads, running.memory_bytes)
            resources = replace(resources, cluster=stack.enter_context(cluster))
        yield [replace(resources, journal=output_journal) for output_journal in journals] or [resources]
