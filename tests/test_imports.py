"""`lint-imports` checks the layers. This checks single modules, with imports in functions and for typing counted."""

from graphlib import TopologicalSorter

import grimp

PACKAGE = "tensorroll_cli"
# `auto` opens a back end in order to time it.
ALLOWED = {(f"{PACKAGE}.backends", f"{PACKAGE}.backends.probe")}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph(PACKAGE, cache_dir=None)
    modules = graph.modules - {PACKAGE}  # The package holds the version, and imports its API lazily.
    imports = {
        module: {other for other in graph.find_modules_directly_imported_by(module) if (module, other) not in ALLOWED}
        for module in modules
    }
    TopologicalSorter(imports).prepare()  # Raises CycleError, with the circle.
