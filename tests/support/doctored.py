"""Statistics with one Hessian changed."""

from dataclasses import replace

from tensorroll_cli.planning.statistics import Statistics, writing


def rewrite(stats, path, changed, change):
    whole = Statistics(stats)
    with writing(path, whole.manifest) as writer:
        for name in whole.manifest.matrices:
            found = whole.read(name, whole.shape(name))
            found = replace(found, hessian=change(found.hessian)) if name == changed else found
            writer.add(name, found, whole.fingerprints(name))
