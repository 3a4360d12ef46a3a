"""From a MODEL argument to a folder on this host, and the identity that artifacts carry."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..runtime.documents import Document
from ..runtime.errors import InputError
from . import hub
from .safetensors.shards import INDEX


class Source(Document):
    model: str
    """An absolute path or a Hub id. It never goes into an artifact."""
    name: str
    revision: str | None = None
    license: str | None = None

    @property
    def hub_revision(self) -> str | None:
        return None if Path(self.model).is_absolute() else self.revision


@dataclass(frozen=True)
class Location:
    source: Source
    folder: Path
    file: Path | None = None
    """The one that was named, if one was."""


def locate(model: str, revision: str | None) -> Location:
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111 (links must stay unresolved)
    if not model or not path.exists():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or path.suffix in (".safetensors", ".json", ".gguf"):
            raise InputError(f"{model}: no such file or folder; give a checkpoint's folder or file, or a Hub id")
        folder = hub.fetch_side_files(model, revision)
        return Location(Source(model=model, name=model, revision=folder.name, license=_license(folder)), folder)
    if revision:
        raise InputError(f"--revision picks a Hub revision, but {model} is a local path; leave it out")

    folder, file = (path, None) if path.is_dir() else (path.parent, None if path.name == INDEX else path)
    name = file.stem if file and not re.fullmatch(r"model(-\d+-of-\d+)?", file.stem) else folder.name
    if cached := re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", folder.as_posix()):
        name, revision = cached[1].replace("--", "/"), cached[2]
    return Location(Source(model=str(path), name=name, revision=revision, license=_license(folder)), folder, file)


def _license(folder: Path) -> str | None:
    """The `license` of the model card's front matter."""
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    front_matter = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    found = front_matter and re.search(r"^license:\s*(?:-\s+|\[)?['\"]?([\w.+-]+)", front_matter[1], re.MULTILINE)
    return found[1] if found else None
