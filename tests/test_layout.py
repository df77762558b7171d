"""What the import contracts in pyproject.toml cannot say."""

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("petalgate", "petalgate_worker", "petalgate_common", cache_dir=None)
    imports = [
        (module, each) for module in graph.modules for each in graph.find_modules_directly_imported_by(module)
    ]
    assert ("petalgate.pool.pool", "petalgate.pool.dispatcher") in imports
    assert [
        chain for module, imported in imports if (chain := graph.find_shortest_chain(imported, module))
    ] == []
