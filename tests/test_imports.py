from graphlib import TopologicalSorter

import pytest


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions count too. import-linter checks only the order of the packages."""
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("netident", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # It raises on a cycle, and names it.
    assert order.index("netident.display") < order.index("netident.plots")
