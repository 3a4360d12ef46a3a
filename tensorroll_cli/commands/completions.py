"""The values that a shell offers for a flag. Each table is imported only when its flag is being completed."""


def targets() -> list[str]:
    from ..targets import TARGETS

    return list(TARGETS)


def backends() -> list[str]:
    from ..backends import BACKENDS

    return ["auto", *BACKENDS]


def simulators() -> list[str]:
    from ..backends import BACKENDS

    return [name for kind in BACKENDS.values() for name in kind.simulators]


def policies() -> list[str]:
    return ["off", "auto", "force"]


def presets() -> list[str]:
    from ..formats.presets import PRESETS

    return list(PRESETS)


def auto_or_off() -> list[str]:
    return ["auto", "off"]


def formats() -> list[str]:
    """Codebook formats come in any width, so only its whole widths are offered."""
    from ..formats import FORMATS, group

    widths = [f"{family}{bits}" for family in ("INT", "CB", "TCQ") for bits in range(2, 9)]
    return list(dict.fromkeys([*FORMATS, *group.NAMES, *group.AFFINE_NAMES, *widths]))


def format_lists(incomplete: str) -> list[str]:
    earlier = incomplete[: incomplete.rfind(",") + 1]
    return [earlier + name for name in formats() if name not in earlier.split(",")]
