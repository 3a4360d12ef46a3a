"""Fetching from the Hugging Face Hub only the files that are read: one by one, as transformers does."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..runtime.errors import InputError
from .safetensors.shards import INDEX, SINGLE, read_index
from .side_files import is_code, is_side_file, named_code

_DOWNLOADS = 8


def fetch_side_files(repo: str, revision: str | None) -> Path:
    """The cache's folder for this revision; its name is the commit."""
    with _explained(repo):
        names = _names(repo, revision)
        first = next((name for name in ("config.json", *names) if name in names and "/" not in name), "config.json")
        folder = _download(repo, revision, first).parent
    # Whoever was once let in may go on with what the cache has.
    cached = any(folder.glob("*.safetensors"))
    _fetch(repo, folder, filter(is_side_file, names), unless_gated=cached)
    if named_code(folder):  # To be copied, and never run.
        _fetch(repo, folder, filter(is_code, names), unless_gated=cached)
    return folder


def fetch_weights(repo: str, folder: Path, single: str = SINGLE) -> None:
    wanted = set(read_index(folder / INDEX).values()) if (folder / INDEX).exists() else {single}
    if all((folder / name).exists() for name in wanted):
        return
    with _explained(repo):
        names = _listed(repo, folder.name)
    others = {name for name in names if name.endswith(".safetensors") and "/" not in name}
    _fetch(repo, folder, wanted if wanted <= set(names) else others | wanted.intersection(names))


def cached_repository(commit: str) -> str | None:
    """The model that the cache holds at this commit. A copy of a repository has its commits, and then none is named."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = [path.parents[1].name for path in Path(HF_HUB_CACHE).glob(f"models--*/snapshots/{commit}")]
    return folders[0].removeprefix("models--").replace("--", "/") if len(folders) == 1 else None


def _fetch(repo: str, folder: Path, names: Iterable[str], unless_gated: bool = False) -> None:
    from huggingface_hub.errors import GatedRepoError

    ignored = [GatedRepoError] if unless_gated else []
    with _explained(repo), suppress(*ignored), ThreadPoolExecutor(_DOWNLOADS) as pool:
        absent = sorted(name for name in names if not (folder / name).exists())
        list(pool.map(partial(_download, repo, folder.name), absent))


def _listed(repo: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    return list_repo_files(repo, revision=revision)


def _download(repo: str, revision: str | None, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name, revision=revision))


def _names(repo: str, revision: str | None) -> list[str]:
    """Of the repository's files. Where the Hub does not answer, the cache must do as it is."""
    from huggingface_hub import try_to_load_from_cache

    try:
        return _listed(repo, revision)
    except Exception:
        for name in ("config.json", "adapter_config.json", SINGLE, INDEX):
            if isinstance(try_to_load_from_cache(repo, name, revision=revision), str):
                return [name]
        raise


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RevisionNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise InputError(
            f"{repo}: it is gated; accept its terms on its page at the Hub, then run `hf auth login` or set HF_TOKEN"
        ) from error
    except OfflineModeIsEnabled as error:
        raise InputError(
            f"{repo}: no such file or folder here, the cache does not hold all of it, and HF_HUB_OFFLINE forbids "
            "fetching it; unset that once"
        ) from error
    except RevisionNotFoundError as error:
        raise InputError(f"{repo}: the Hub has no such revision of it; correct --revision") from error
    except Exception as error:  # The client lets its HTTP library's errors through, and has changed that library.
        cause = " ".join(str(error).split("\n\n")[0].split())[:200]
        raise InputError(
            f"{repo}: no such file or folder here, and the Hub did not supply it ({cause}); "
            "check the name, the revision and the network, and run `hf auth login` for a private model"
        ) from error
