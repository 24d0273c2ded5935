"""The shape of the package. `lint-imports` checks the layers, and cycles between folders."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

# grimp counts imports inside functions and under TYPE_CHECKING too.
GRAPH = grimp.build_graph("llmgw", cache_dir=None)
PACKAGES = sorted(GRAPH.find_children("llmgw"))


@pytest.mark.parametrize("package", PACKAGES)
def test_no_module_imports_itself_through_others(package):
    modules = {package, *GRAPH.find_descendants(package)}
    importers = {module: GRAPH.find_modules_that_directly_import(module) & modules for module in modules}
    try:
        TopologicalSorter(importers).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(error.args[1]))
