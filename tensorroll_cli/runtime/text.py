"""Text from other people's files, made fit to be written out."""


def without_surrogates(text: str) -> str:
    """With `?` for each half of a surrogate pair. JSON and file names can hold one, and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
