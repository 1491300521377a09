"""The layering that docs/architecture.md describes."""

import ast
from graphlib import TopologicalSorter

import tiny

PACKAGE = tiny.ROOT / "r2t_lmeval"
LAYERS = ["__main__", "cli", "api", "study", "analysis", "harness", "scoring", "method", "engines", "demo", "plugin"]
LAYERS += ["legacy", "problems", "runtime", "files", "errors", "digest"]
FORBIDDEN = {
    "method": {"lm_eval"},
    "engines": {"lm_eval"},
    "scoring": {"lm_eval", "torch"},
    "analysis": {"lm_eval", "torch"},
}
MODULES = {
    ".".join(path.relative_to(tiny.ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imported(path):
    """Wherever in the file, so lazy imports and those for type checkers count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_point_one_way():
    for module, path in MODULES.items():
        layer = module.split(".")[1]
        for library, *names in (name.split(".") for name in imported(path)):
            assert library not in FORBIDDEN.get(layer, ()), module
            assert library != "r2t_lmeval" or LAYERS.index(names[0]) >= LAYERS.index(layer), module


def test_no_modules_import_each_other():
    graph = {module: MODULES.keys() & imported(path) for module, path in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_reading_results_loads_no_torch():
    modules = "r2t_lmeval.cli, r2t_lmeval.analysis.compare, r2t_lmeval.analysis.report"
    assert tiny.run("python", "-c", f"import sys, {modules}; print('torch' in sys.modules)").stdout.strip() == "False"
