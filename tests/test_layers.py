"""What import-linter's contracts cannot say."""

import graphlib

import grimp

from tests.harness import ROOT


def test_no_module_imports_itself_by_any_route():
    """Late and typing-only imports count."""
    graph = grimp.build_graph("remediate", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    in_order = list(graphlib.TopologicalSorter(imports).static_order())
    assert len(in_order) == len(list((ROOT / "remediate").rglob("*.py")))


def test_only_the_public_surface_lies_loose():
    loose = {path.name for path in (ROOT / "remediate").glob("*.py")}
    assert loose == {"__init__.py", "__main__.py", "facts.py", "p2p.py"}
