"""Statistics with their Hessians changed."""

from dataclasses import replace

from tensorroll_cli.statistics.file import StatisticsFile, writing


def rewrite(stats, path, change, only=None):
    whole = StatisticsFile(stats)
    with writing(path, whole.manifest) as writer:
        for name in whole.manifest.matrices:
            found = whole.read(name, whole.shape(name))
            found = replace(found, hessian=change(found.hessian)) if only in (None, name) else found
            writer.add(name, found, whole.fingerprints(name))
