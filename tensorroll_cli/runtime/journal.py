"""What an unfinished command has done, kept beside its output so that the same command can carry on.

Each line of OUT.journal is a checksum and a JSON object: a section's name, and either the facts that its work
depends on, which begin it anew, or results of its jobs. Reading stops at the first line that is not whole.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any

import xxhash

from .. import __version__
from .errors import CapError, InputError, OccupiedError, some
from .files import journal_path, locked, naming_a_full_disk, partial_of, remove, scratch_of, stamp, sync, write_at
from .observer import note

Facts = Mapping[str, str]
"""What some work depends on: each thing's value or digest, under the name that users know it by."""
SCANNING = "Scanning"
_COMMIT_SECONDS = 0.5
_JOURNAL_START = rb'[0-9a-f]{8} \{"|[0-9a-f]{0,8} ?\{?(\0|\Z)'
_PARTIAL_START = rb"\0*\Z|.*tensorroll\."
"""A header is written last, and begins with a key of ours."""


def _identity(path: Path) -> str:
    """Changes when the file does: a digest for the small kinds of file, and else the size and times."""
    with suppress(OSError):
        if path.suffix in (".json", ".md", ".txt", ".jinja", ".model"):
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return stamp(path)


def _line(entry: object) -> bytes:
    text = json.dumps(entry, separators=(",", ":")).encode()
    return b"%s %s\n" % (xxhash.xxh32_hexdigest(text).encode(), text)


def read_entries(lines: Iterable[bytes]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The journal's whole entries, each after its length in bytes."""
    for line in lines:
        if line[:9] != xxhash.xxh32_hexdigest(line[9:-1]).encode() + b" " or not line.endswith(b"\n"):
            return
        yield len(line), json.loads(line[9:])


@dataclass
class Section:
    """One stage's results. Outside a journal, they are only kept in memory."""

    facts: Facts = field(default_factory=dict)
    done: dict[str, Any] = field(default_factory=dict)
    data: Path | None = None
    """The file that the results speak of. It is flushed to the disk before they are."""
    begun: bool = False
    unwritten: list[str] = field(default_factory=list)

    def add(self, key: str, result: object) -> None:
        self.done[key] = result
        self.unwritten.append(key)


class Journal:
    def __init__(self, output: Path, descriptor: int, inputs: Callable[[], Iterable[Path]], asked: Facts) -> None:
        self.output, self._descriptor, self._inputs, self._asked = output, descriptor, inputs, asked
        self._sections: dict[str, Section] = {}
        self._length = 0
        self._lock = Lock()
        self._has_said_afresh = False
        with open(descriptor, "rb", closefd=False) as file, suppress(ValueError, KeyError, TypeError):
            for length, entry in read_entries(file):
                if "facts" in entry:
                    self._sections[entry["section"]] = Section(entry["facts"], begun=True)
                else:
                    self._sections[entry["section"]].done |= entry["done"]
                self._length += length
        self.contents: dict[str, str] = {}
        """Digests of scanned inputs. Later stages go by them, and so outlast a new download of the same weights."""
        self.inherited = set(self._sections)
        self.resumed = bool(self.inherited)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Taken once, before any of them is read."""
        return {str(path): _identity(path) for path in self._inputs()}

    @property
    def folder(self) -> Path:
        return scratch_of(self.output)

    @property
    def mark(self) -> Path:
        """A cluster's workers write only while this file holds their run's token."""
        return self.folder / "mark"

    def section(self, name: str, own_facts: Facts, as_asked: bool = True) -> Section:
        """Its work depends on the inputs, on `own_facts` and, unless told otherwise, on the command's settings."""
        inputs = self.inputs | ({} if name == SCANNING else self.contents)
        facts = {"the release of tensorroll": __version__, **inputs, **(self._asked if as_asked else {}), **own_facts}
        earlier = self._sections.get(name)
        inherited = name in self.inherited
        self.inherited.discard(name)
        if earlier and earlier.facts == facts:
            if inherited and earlier.done:
                note(f"{name}: carrying on from {journal_path(self.output)}")
            return earlier
        if earlier and inherited and not self._has_said_afresh:
            changed = [key for key in {**facts, **earlier.facts} if facts.get(key) != earlier.facts.get(key)]
            changed = [key for key in changed if key not in own_facts] or changed
            note(f"{name}: starting afresh, because {some(changed)} changed since {self.output} was begun")
            self._has_said_afresh = True
        with self._lock:
            self._sections[name] = Section(facts)
        return self._sections[name]

    def commit(self) -> None:
        with self._lock:
            for name, section in self._sections.items():
                keys = section.unwritten[:]
                if not keys:
                    continue
                if section.data:
                    with suppress(FileNotFoundError):  # It has been finished, and renamed.
                        sync(section.data)
                lines = b"" if section.begun else _line({"section": name, "facts": section.facts})
                lines += _line({"section": name, "done": {key: section.done[key] for key in keys}})
                os.ftruncate(self._descriptor, self._length)
                write_at(self._descriptor, lines, self._length)
                os.fsync(self._descriptor)
                self._length += len(lines)
                section.begun = True
                del section.unwritten[: len(keys)]

    def keep_committing(self, ended: Event, stopped: Event) -> None:
        last = False
        while not last:
            last = ended.wait(_COMMIT_SECONDS)
            with suppress(OSError):  # On a full disk the work itself fails, with the better message.
                self.commit()
        os.close(self._descriptor)
        stopped.set()

    @property
    def committed(self) -> bool:
        return self._length > 0

    @property
    def worth_keeping(self) -> bool:
        return any(section.done for section in self._sections.values())

    def discard(self) -> None:
        with self._lock:
            self._sections = {}
        shutil.rmtree(self.folder, ignore_errors=True)
        remove(partial_of(self.output))
        journal_path(self.output).unlink(missing_ok=True)


def _begins_as(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(256), re.DOTALL))


def _refuse_others_files(output: Path) -> None:
    """A run removes its work files in the end, so it refuses to start if another's files have their names."""
    journal, partial = journal_path(output), partial_of(output)
    if journal.is_file():
        others = [] if _begins_as(journal, _JOURNAL_START) else [journal]
    else:
        others = [path for path in (journal, partial, scratch_of(output)) if path.is_dir()]
        if partial.is_file() and not _begins_as(partial, _PARTIAL_START):
            others.append(partial)
    if others:
        raise InputError(f"{others[0]}: the run needs this name, and did not leave it; move it, or give another -o")


@contextmanager
def keeping(output: Path, inputs: Callable[[], Iterable[Path]], asked: Facts) -> Iterator[Journal]:
    """Claims the output. The journal goes once the block has finished, or has refused its input without loss."""
    _refuse_others_files(output)
    with locked(journal_path(output), output) as descriptor:
        journal = Journal(output, os.dup(descriptor), inputs, asked)
        ended, stopped = Event(), Event()
        journal.mark.unlink(missing_ok=True)
        Thread(target=journal.keep_committing, args=(ended, stopped), daemon=True).start()
        keep = False
        wait_seconds = None
        try:
            with naming_a_full_disk(output):
                yield journal
        except OccupiedError:
            keep = journal.worth_keeping
            raise
        except InputError as error:
            keep = journal.resumed or (isinstance(error, CapError) and journal.committed)
            keep = keep or any(journal.folder.glob("*.stats"))
            raise
        except BaseException as error:
            # After an interrupt on a slow disk, the last results are given up rather than the user kept waiting.
            keep = journal.worth_keeping
            wait_seconds = None if isinstance(error, Exception) else 1
            raise
        finally:
            if not keep:
                journal.discard()
            ended.set()
            stopped.wait(wait_seconds)
