"""The `general.*` keys that say what a model is and where it comes from."""

from ...models.naming import name_parts
from ...sources.gguf.header import Value
from ...sources.location import Source


def description(source: Source, weights: int) -> dict[str, Value | None]:
    """A document that has no card for its source gets none of them, and so the bytes that it always has."""
    card = source.card
    if not card:
        return {}
    keys: dict[str, Value | None] = {
        **name_parts(source.title, weights),
        "license.name": card.license_name,
        "license.link": card.license_link,
        "tags": [*dict.fromkeys([*(card.tags or ()), *filter(None, [card.task])])],
        "languages": source.languages,
    }
    bases = [source.hub_id] if source.adapter and source.hub_id else card.base_models or ()
    keys["base_model.count"] = len(bases)
    for number, base in enumerate(bases):
        owner, _, name = base.rpartition("/")
        facts = {"name": name, "organization": owner, "repo_url": f"https://huggingface.co/{base}"}
        keys |= {f"base_model.{number}.{key}": value for key, value in facts.items()}
    return {f"general.{key}": value for key, value in keys.items()}
