"""The layering that docs/architecture.md describes."""

import ast

import tiny

LAYERS = ["__main__", "cli", "api", "study", "analysis", "harness", "scoring", "engines", "method", "demo", "plugin"]
LAYERS += ["legacy", "problems", "runtime", "files", "errors", "digest"]
FORBIDDEN = {
    "method": {"lm_eval"},
    "engines": {"lm_eval"},
    "scoring": {"lm_eval", "torch"},
    "analysis": {"lm_eval", "torch"},
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    package = tiny.ROOT / "r2t_lmeval"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for library, *names in imported(path):
            assert library not in FORBIDDEN.get(layer, ()), path
            assert library != "r2t_lmeval" or LAYERS.index(names[0]) >= LAYERS.index(layer), path
