"""The rules of CONTRIBUTING.md about packages and names that the linters cannot check."""

import ast
from collections import defaultdict

from tests.harness import ROOT

MAX_MODULES = 12
MODULES = [path for top in ("elasticd", "agent", "trainer") for path in (ROOT / top).rglob("*.py")]
# Both frameworks' callbacks have this name, and mean the same by it.
SHARED_CLASS_NAMES = {"ElasticCallback"}


def test_no_package_has_too_many_modules():
    modules = defaultdict(list)
    for path in MODULES:
        if not path.name.startswith("__"):
            modules[path.parent].append(path.name)
    assert ROOT / "agent" / "core" / "model" in modules
    assert {package for package, names in modules.items() if len(names) > MAX_MODULES} == set()


def test_no_class_name_has_two_meanings():
    paths = defaultdict(list)
    for path in MODULES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                paths[node.name.lstrip("_")].append(path)
    assert {name for name, found in paths.items() if len(found) > 1} == SHARED_CLASS_NAMES


def test_every_module_has_a_docstring():
    modules = [path for path in MODULES if path.name != "__main__.py"]
    assert [path for path in modules if not ast.get_docstring(ast.parse(path.read_text()))] == []
