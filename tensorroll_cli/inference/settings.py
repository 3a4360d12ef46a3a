"""What transformers makes of the small files that a container carries. Code that they name never runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from ..runtime.errors import InputError, TensorRollError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_PROCESSORS = {"preprocessor_config.json", "processor_config.json"}
_VOCABULARIES = ("tokenizer", "vocab", "spiece", "sentencepiece", "tekken")
_LOCAL = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def refusing(subject: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (TensorRollError, MemoryError):
        raise
    except Exception as error:  # Its loaders raise many kinds.
        if "trust_remote_code" in str(error):
            raise InputError(f"{subject} needs its own code, which is never run; {remedy}") from error
        raise InputError(f"{subject} is refused by transformers: {error}; {remedy}") from error


@contextmanager
def _folder_of(files: Mapping[str, bytes]) -> Iterator[Path]:
    with TemporaryDirectory(prefix="tensorroll-") as name:
        for file, data in files.items():
            path = Path(name, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield Path(name)


def config_of(container: Path, files: Mapping[str, bytes], given: Any) -> Any:
    if given is None and CONFIG not in files:
        raise InputError(f"{container}: it carries no {CONFIG}; give its source's with config=")
    if isinstance(given, str | Path) and not Path(given).exists():
        raise InputError(f"{given}: no such config; give a {CONFIG}, its folder, or a config of transformers")
    with refusing(f"{container}: the config", "upgrade transformers, or give another with config="):
        if given is None:
            with _folder_of({CONFIG: files[CONFIG]}) as folder:
                config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
        elif isinstance(given, transformers.PreTrainedConfig):
            config = deepcopy(given)
        else:
            config = transformers.AutoConfig.from_pretrained(given, **_LOCAL)
    if given is None:
        config._attn_implementation = None  # It may name a kernel on the Hub, which is code.
    for level in (config, config.get_text_config()):
        vars(level).pop("quantization_config", None)  # That was the source's.
    config.name_or_path = str(container)
    return config


def generation_config_of(container: Path, files: Mapping[str, bytes]) -> Any:
    """None if it carries none."""
    if GENERATION_CONFIG not in files:
        return None
    subject = f"{container}: its {GENERATION_CONFIG}"
    with (
        refusing(subject, "mend the source's, and quantize again"),
        _folder_of({GENERATION_CONFIG: files[GENERATION_CONFIG]}) as folder,
    ):
        return transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)


def tokenizer_of(container: Path, files: Mapping[str, bytes]) -> Any:
    has_processor = not _PROCESSORS.isdisjoint(files)
    remedy = "load its source's with transformers"
    if not has_processor and not any(name.startswith(_VOCABULARIES) for name in files):
        raise InputError(f"{container}: it carries no tokenizer or processor; {remedy}")
    loader = transformers.AutoProcessor if has_processor else transformers.AutoTokenizer
    with refusing(f"{container}: its tokenizer", remedy), _folder_of(files) as folder:
        return loader.from_pretrained(folder, **_LOCAL)
