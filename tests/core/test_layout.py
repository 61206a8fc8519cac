"""What `lint-imports` cannot see of the layout."""

from graphlib import TopologicalSorter

import grimp

PACKAGES = ("launchers", "harness", "sharding")


def test_no_module_imports_itself_even_through_its_own_package():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # a cycle raises, and is named
    assert order.index("sharding.plan") < order.index("harness.api")
