"""The few rules of the package's shape."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT / "bonsai_run").with_suffix("").parts): path
    for path in (ROOT / "bonsai_run").rglob("*.py")
}
BASICS = {"errors", "system", "options", "files"}
# What each sub-package may import, beside itself. The GPU borrows a drafter's constants from the reference.
MAY_IMPORT = {
    "cpu": BASICS | {"engine"},
    "gpu": BASICS | {"engine", "cpu"},
    "text": BASICS | {"engine", "scheduler", "speculate"},
    "files": BASICS | {"text"},
}


def imports_of(path):
    nodes = [
        node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom | ast.Import)
    ]
    return {f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for node in nodes for alias in node.names}


def own_imports_of(module):
    return {name.split(".")[1] for name in imports_of(MODULES[module]) if name.startswith("bonsai_run.")}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_sub_packages_know_only_what_they_need(package):
    used = {name for module in MODULES if module.startswith(f"{package}.") for name in own_imports_of(module)}
    assert used and used - {package} <= MAY_IMPORT[package]


def test_nothing_below_the_command_prints_or_imports_it():
    below = [module for module in MODULES if not module.startswith(("cli.", "jobs.", "daemon.", "__main__"))]
    assert not [
        module for module in below if "cli" in own_imports_of(module) or " print(" in MODULES[module].read_text("utf-8")
    ]


def test_only_the_scheduler_steps_the_engine():
    callers = {
        module
        for module, path in MODULES.items()
        if any(f"engine.{call}(" in path.read_text("utf-8") for call in ("forward", "prefill"))
    }
    assert callers == {"scheduler.scheduler"}


def test_sub_packages_are_one_deep():
    assert max(module.count(".") for module in MODULES) == 1


def test_no_test_imports_another():
    assert not [
        path.name for path in (ROOT / "tests").rglob("*.py") if any(".test_" in name for name in imports_of(path))
    ]
