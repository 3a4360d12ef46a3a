"""From a checkpoint to its statistics file."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from ..models import Model
from ..runtime.claims import Claim
from ..runtime.errors import InputError, some
from ..runtime.files import check_space, partial_of, stamp
from ..runtime.jobs import Resources
from ..runtime.memory import Footprint
from ..runtime.needs import Needs
from ..runtime.observer import warn
from ..sources.scan import digest, refuse_non_finite, scan, window_rows
from ..statistics.file import MatrixEntry, StatisticsFile, StatisticsManifest, weights_digest, writing
from ..statistics.fingerprints import fingerprints
from . import TORCH_BYTES
from .corpus import reading_footprint
from .devices import torch_session
from .network import Network
from .products import Stack
from .progress import SavedSteps
from .sampling import opened_with, write_text
from .sizes import Sizes, claim
from .sweep import Sweep
from .text import FEWEST_TOKENS, Text
from .text_files import unpacked_size

SEQUENCES, LENGTH = 64, 224
_FEWEST_CHARACTERS_A_TOKEN = 2


def checked_digests(network: Network, resources: Resources) -> dict[str, str]:
    """Of the checkpoint's tensors that it uses, which must be finite."""
    scans = scan(
        list({tensor.name: tensor for name in network.shapes for tensor in network.weights.sources(name)}.values()),
        resources,
    )
    for name, scanned in scans.items():
        refuse_non_finite(name, scanned.non_finite)
    return {name: weights_digest(scanned.chunks) for name, scanned in scans.items()}


class Calibration:
    def __init__(
        self, model: Model, texts: Sequence[Path], tokens: int | None, device: str, resources: Resources
    ) -> None:
        """Reads neither the texts nor the weights."""
        self._model, self._texts, self._resources = model, texts, resources
        if tokens is not None and tokens < FEWEST_TOKENS:
            raise InputError(f"--tokens {tokens}: give {FEWEST_TOKENS} or more; the default is {SEQUENCES * LENGTH}")
        with torch_session(resources.threads):
            self._network = network = Network(model, "calibrated", device)
        self._words = Text(model, network.shapes[network.embedding][0], resources.memory)
        self._sequences, self._length = SEQUENCES, min(LENGTH, network.context)
        if tokens:  # As long as they can be, for a total that is near.
            self._sequences = -(-tokens // self._length)
            self._length = tokens // self._sequences

    @property
    def needs(self) -> Needs:
        tokens = self._sequences * self._length
        if self._texts:  # They may have fewer than were asked for.
            characters = unpacked_size(self._texts, tokens * _FEWEST_CHARACTERS_A_TOKEN)
            tokens = characters // _FEWEST_CHARACTERS_A_TOKEN
        sizes = Sizes(self._network, tokens)
        return Needs(
            local_steps=(self._largest_step(sizes), *map(reading_footprint, self._texts)),
            libraries=TORCH_BYTES,
            files=sizes.statistics_bytes,
            scratch=sizes.on_disk(writing=not self._texts),
        )

    def check_texts(self) -> None:
        """Reads and tokenizes them, so that a bad one is refused before the long work."""
        _ = self._tokens

    @cached_property
    def _tokens(self) -> torch.Tensor:
        """[sequences, length]. Where the model writes the text, only their openings are filled in."""
        if not self._texts:
            return opened_with(self._words.openings(self._sequences), self._length).to(self._network.device)
        tokens = self._words.shared_windows(self._texts, self._length, self._sequences)
        count, wanted = tokens.numel(), self._sequences * self._length
        if count < wanted:
            names = some(map(str, self._texts))
            warn(f"{names}: they give {count:,} tokens of the {wanted:,} wanted, so damping rises")
        return tokens.to(self._network.device)

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self._network, self._tokens.numel())

    def _largest_step(self, sizes: Sizes) -> Footprint:
        steps = [sizes.tracing(), sizes.sweeping()]
        return max(steps if self._texts else [*steps, sizes.writing(self._sequences)])

    def write(self, output: Path, resources: Resources, place: Claim | None = None) -> StatisticsManifest:
        """Runs the model, and writes its statistics. `place` is checked once more before the file takes its name."""
        journal, network, memory = resources.journal, self._network, resources.memory
        assert journal, "its place in the work is kept there"
        estimated = self._largest_step(self._sizes)
        room, digests = claim(memory, estimated), checked_digests(network, resources)
        facts = {"the text": digest(self._tokens.cpu().numpy()), "the precision": str(network.dtype)}
        kept = journal.section("Calibrating", facts, as_asked=False)
        if kept.done.get("finished") == stamp(output):
            return StatisticsFile(output).manifest
        with torch_session(self._resources.threads):
            network.trace()
            network.narrow()
        traced = self._largest_step(self._sizes)
        room = claim(memory, traced) if traced > estimated else room
        ends = (network.weights.sources(name) for name in (network.embedding, network.head))
        tied = len({digests[tensor.name] for sources in ends for tensor in sources}) == 1
        manifest = self._manifest(digests, tied)
        idle = list[str]()
        folder, kept.data = journal.folder / "activations", partial_of(output)
        with torch_session(self._resources.threads), writing(output, manifest, resumable=True) as writer:
            progress = SavedSteps(folder, kept, journal.commit)
            check_space(output, writer.bytes + self._sizes.on_disk(not self._texts), folder.iterdir())
            earlier = [name for name in manifest.matrices if name in kept.done]
            if not (all(writer.keep(name, MatrixEntry(**kept.done[name])) for name in earlier) and progress.resume()):
                warn(f"what an earlier run left of {output} is damaged, so calibration starts afresh")
            for matrix in self._sweep(progress, room).statistics(tied):
                name = self._name(matrix.name, matrix.number)
                bands = torch.split(matrix.values, window_rows(matrix.values.shape))
                prints = fingerprints(band.float().cpu().numpy() for band in bands)
                kept.add(name, writer.add(name, matrix.statistics, prints).as_json())
                if not matrix.reached and "expert" in name:
                    idle.append(name)
                del matrix, bands
            if place:
                place.check([output])
        kept.add("finished", stamp(output))
        journal.commit()
        shutil.rmtree(folder)
        if idle:
            warn(f"no token chose {some(idle)}; a more varied --text, or more --tokens, may reach them")
        return writer.manifest

    def _name(self, parameter: str, number: int) -> str:
        """A matrix that is simply a tensor of the checkpoint has that tensor's name."""
        stack, source = self._network.stacks.get(parameter), self._network.weights.sole_source(parameter)
        return source.name if source and not (stack and stack.length > 1) else f"{parameter}#{number}"

    def _manifest(self, digests: dict[str, str], tied: bool) -> StatisticsManifest:
        network, source = self._network, self._model.source
        rows, width = network.shapes[network.embedding]
        tables = [network.embedding] if tied else [network.embedding, network.head]
        stacks = dict.fromkeys(tables, Stack(1, (rows, width))) | network.stacks
        by_name = {self._name(name, at): stack for name, stack in stacks.items() for at in range(stack.length)}
        return StatisticsManifest(
            model=source.name,
            revision=source.revision,
            text=", ".join(path.absolute().name for path in self._texts) or "written by the model",
            tokens=self._tokens.numel(),
            matrices={
                name: MatrixEntry(weights=digests.get(name, ""), shape=stack.shape, rank=stack.rank)
                for name, stack in by_name.items()
            },
            others={name: digest for name, digest in digests.items() if name not in by_name},
            settings=self._model.description("calibrated").settings,
        )

    def _sweep(self, progress: SavedSteps, room: int) -> Sweep:
        """All chance is drawn at the start, so that a resumed run meets the same."""
        network, tokens, generator = self._network, self._tokens, torch.Generator().manual_seed(0)
        recorded = False
        if not self._texts:
            points = torch.rand(tokens.shape[1] - 1, len(tokens), generator=generator)
            recorded = write_text(network, tokens, points, progress, room)
        return Sweep(network, tokens, torch.rand(tokens.shape, generator=generator), progress, recorded)
