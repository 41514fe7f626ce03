"""The package's shape: a module imports only from its own layer and those below it."""

import ast
from fnmatch import fnmatch
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "bonsai_run"
LAYERS = """
    __init__ __main__
    cli cli_*
    model
    schedule
    reuse reuse_*
    generate generate_*
    constraint constraint_*
    request
    decode
    speculate draft_*
    gpu_engine
    gpu_step gpu_prefill gpu_drafter
    gpu_sequence gpu_weights
    gpu_memory
    gpu_budget
    gpu_fit
    gpu_plan
    gpu_driver gpu_sensors
    gpu_abi gpu_build
    reference reference_*
    engine
    chat chat_* tokenizer sampling kv
    file_drafter file_checkpoint file_means
    file_*
    system errors
""".strip().splitlines()
MODULES = {path.stem: path for path in PACKAGE.glob("*.py")}


def layer_of(module):
    return next(index for index, line in enumerate(LAYERS) if any(fnmatch(module, name) for name in line.split()))


def imports_of(module):
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names |= {f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("bonsai_run.")} & MODULES.keys()


def test_imports_point_down_and_form_no_cycle():
    graph = {module: imports_of(module) for module in MODULES}
    assert "decode" in graph["generate"]
    assert not [(module, used) for module in graph for used in graph[module] if layer_of(used) < layer_of(module)]
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_package_is_flat():
    assert set(PACKAGE.rglob("*.py")) == set(MODULES.values())
