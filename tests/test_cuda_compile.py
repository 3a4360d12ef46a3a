"""Every kernel through the real nvcc, for each generation of card."""


from outside import call

from tensorroll_cli.backends.cuda import sources

ARCHITECTURES = (75, 80, 90, 120)


def compile_for_all(folder, name, text, *options):
    (folder / name).write_text(text)
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in ARCHITECTURES]
    return call("nvcc", "-fatbin", *sources.OPTIONS, *targets, *options, folder / name, "-o", folder / f"{name}.fatbin")
