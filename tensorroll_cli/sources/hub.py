"""Fetching from the Hugging Face Hub only the files that are read: one by one, as transformers does."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..runtime.errors import InputError
from .safetensors.shards import INDEX, SINGLE, read_index

COMPANION_FILES = (
    "LICENSE",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
"""Those that a quantized folder takes along unchanged."""
SIDE_FILES = (INDEX, "README.md", "adapter_config.json", "config.json", *COMPANION_FILES)
_DOWNLOADS = 8


def fetch_side_files(repo: str, revision: str | None) -> Path:
    """The cache's folder for this revision; its name is the commit."""
    with _explained(repo):
        names = _names(repo, revision)
        first = next((name for name in ("config.json", *names) if name in names and "/" not in name), "config.json")
        folder = _download(repo, revision, first).parent
    _fetch(repo, folder, SIDE_FILES.__contains__)
    return folder


def fetch_weights(repo: str, folder: Path) -> None:
    wanted = set(read_index(folder / INDEX).values()) if (folder / INDEX).exists() else {SINGLE}
    for chosen in (wanted.__contains__, lambda name: name.endswith(".safetensors") and "/" not in name):
        if not all((folder / name).exists() for name in wanted):
            _fetch(repo, folder, chosen)


def _fetch(repo: str, folder: Path, chosen: Callable[[str], bool]) -> None:
    with _explained(repo), ThreadPoolExecutor(_DOWNLOADS) as pool:
        absent = [name for name in _names(repo, folder.name) if chosen(name) and not (folder / name).exists()]
        list(pool.map(partial(_download, repo, folder.name), absent))


def _download(repo: str, revision: str | None, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name, revision=revision))


def _names(repo: str, revision: str | None) -> list[str]:
    """Of the repository's files. Where the Hub does not answer, the cache must do as it is."""
    from huggingface_hub import list_repo_files, try_to_load_from_cache

    try:
        return list_repo_files(repo, revision=revision)
    except Exception:
        for name in ("config.json", SINGLE, INDEX):
            if isinstance(try_to_load_from_cache(repo, name, revision=revision), str):
                return [name]
        raise


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise InputError(
            f"{repo}: it is gated; accept its terms on its page at the Hub, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except Exception as error:  # The client lets its HTTP library's errors through, and has changed that library.
        cause = " ".join(str(error).split("\n\n")[0].split())[:200]
        raise InputError(
            f"{repo}: no such file or folder here, and the Hub did not supply it ({cause}); "
            "check the name, the revision and the network, and run `hf auth login` for a private model"
        ) from error
