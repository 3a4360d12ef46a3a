"""Which model a GGUF file holds. Its converter named it after a folder, which in the Hub's cache is a commit."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from .. import hub
from ..card import HUB_ID, card_of, is_commit, is_stated
from ..location import Source
from ..private import is_private_text, without_private
from .header import Value
from .parts import whole_path

_HUB, _BASE = "https://huggingface.co/", re.compile(r"base_model\.\d+\.repo_url")
_NAMELESS = re.compile(r"(?i)(ggml-)?model([-._](b?f\d\d|q8_0))?|b?f\d\d|q8_0|.*[0-9a-f]{40}.*")
"""Names of files and folders that say nothing of the model."""


def identified(source: Source, path: Path, metadata: Mapping[str, Value]) -> Source:
    """`source` is what the file's place says. A card beside it may be any model's, except in the Hub's cache."""
    general = {key.removeprefix("general."): value for key, value in metadata.items() if key.startswith("general.")}
    general = without_private(general)
    bases = [str(url).removeprefix(_HUB) for key, url in general.items() if _BASE.fullmatch(key)]
    front_matter = {key.replace(".", "_"): value for key, value in general.items()}
    license, card = card_of(front_matter | {"language": general.get("languages"), "base_model": bases})
    if source.hub_id:
        return source.model_copy(update={"license": license or source.license, "card": card})
    name, revision = _name_and_revision(path, metadata)
    return source.model_copy(update={"name": name, "revision": revision, "license": license, "card": card})


def _name_and_revision(path: Path, metadata: Mapping[str, Value]) -> tuple[str, str | None]:
    """There is a revision only where the name is a Hub id."""
    name = metadata.get("general.name")
    name = name.strip() if isinstance(name, str) else ""
    if is_private_text(name):  # Some converters write the whole path of the checkpoint.
        last_name = PureWindowsPath(name).name
        name = "" if is_private_text(last_name) else last_name
    repository = hub.cached_repository(name.lower()) if is_commit(name) else None
    if repository:
        return repository, name.lower()
    revision = str(metadata.get("tensorroll.source_revision"))
    if is_commit(revision) and "/" in name and HUB_ID.fullmatch(name):
        return name, revision
    if is_stated(name) and not is_commit(name):
        return name, None
    places = whole_path(path).stem, path.parent.name
    named = [place for place in places if place and not _NAMELESS.fullmatch(place)]
    return named[0] if named else str(metadata.get("general.architecture", "model")), None
