"""The rules of the package's shape, checked on its syntax trees."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def parse_all(folder):
    """Returns the tree of each module in a folder, by its dotted name."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
        for path in (ROOT / folder).rglob("*.py")
    }


MODULES = parse_all("bonsai_run")
TESTS = parse_all("tests")
BASICS = {"errors", "system", "options", "timing"}
FRONT_ENDS = {"__main__", "cli", "jobs", "daemon", "plugins"}
MAY_IMPORT = {  # What each sub-package may import, beside itself.
    "options": {"errors", "system"},
    "files": BASICS,
    "text": BASICS | {"files", "engine"},
    "cpu": BASICS | {"files", "engine"},
    # The GPU borrows a drafter's constants from the reference.
    "gpu": BASICS | {"files", "engine", "eviction", "cpu"},
    "speculate": BASICS | {"files", "engine"},
    "scheduler": BASICS | {"files", "engine", "eviction", "speculate"},
}


def nodes_of(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def imported_names(tree):
    """Returns all that a module imports, also inside functions and for type checking."""
    names = {alias.name for node in nodes_of(tree, ast.Import) for alias in node.names}
    for node in nodes_of(tree, ast.ImportFrom):
        names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


IMPORTS = {name: imported_names(tree) & MODULES.keys() for name, tree in MODULES.items()}


def package_of(module):
    return module.split(".")[1]


def called_names(tree):
    calls = (node.func for node in nodes_of(tree, ast.Call))
    return {getattr(callee, "attr", None) or getattr(callee, "id", None) for callee in calls}


def test_imports_form_no_circle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_sub_packages_know_only_what_they_need(package):
    inside = [module for module in MODULES if package_of(module) == package]
    used = {package_of(imported) for module in inside for imported in IMPORTS[module]}
    assert used and used - {package} <= MAY_IMPORT[package]


def test_nothing_below_the_command_prints_or_imports_it():
    below = [module for module in MODULES if package_of(module) not in FRONT_ENDS]
    assert [module for module in below if FRONT_ENDS & set(map(package_of, IMPORTS[module]))] == []
    assert [module for module in below if "print" in called_names(MODULES[module])] == []


def test_only_the_scheduler_steps_the_engine():
    def steps(call):
        method = getattr(call.func, "attr", None)
        return method == "prefill" or (method == "decode" and "engine" in ast.unparse(call.func))

    callers = {name for name, tree in MODULES.items() if any(map(steps, nodes_of(tree, ast.Call)))}
    assert callers == {"bonsai_run.scheduler.scheduler"}


def test_no_two_public_classes_share_a_name():
    classes = Counter(
        node.name for tree in MODULES.values() for node in nodes_of(tree, ast.ClassDef)
    )
    assert [name for name, count in classes.items() if count > 1 and name[0] != "_"] == []


def test_sub_packages_are_one_deep():
    assert max(module.count(".") for module in MODULES) == 2


def test_no_test_imports_another():
    imported = {name for tree in TESTS.values() for name in imported_names(tree)}
    assert [name for name in imported if name.startswith("tests.") and ".test_" in name] == []
