"""No import runs upward in the order of the packages, and no modules import each other in a circle.

An import counts wherever it stands: in a function, under `TYPE_CHECKING`, or as a name in a string.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "paddle_fp4"
# Lowest first, as in docs/architecture.md. "" is the package's own __init__.py.
ORDER = [
    "version",
    "config",
    "core",
    "paddle_api",
    "ops",
    "comm",
    "nn",
    "optim",
    "integrations",
    "nlp",
    "compat",
    "exporting",
    "",
    "cli",
    "__main__",
]
IMPORTING_CALLS = {"import_module", "resolve_name", "run_module", "__import__"}


def module_name(path):
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


def names_in_statement(node, package):
    """The dotted names that an `import` statement in `package` reaches."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    base = node.module
    if node.level:
        start = package.rsplit(".", node.level - 1)[0]
        base = f"{start}.{node.module}" if node.module else start
    return [f"{base}.{alias.name}" for alias in node.names]


def name_in_call(node):
    """The literal name that a call such as `import_module` gets. Of an f-string, its literal start."""
    function = ast.unparse(node.func).rpartition(".")[2]
    if function not in IMPORTING_CALLS or not node.args:
        return None
    name = node.args[0]
    if isinstance(name, ast.JoinedStr):
        name = name.values[0]
    if not isinstance(name, ast.Constant) or name.value == f"{PACKAGE}.":
        return None
    return name.value.replace(":", ".").rstrip(".")


def name_in_table(text, modules):
    """The object that a string such as "nn.layers:Linear" names, for other code to load."""
    if not re.fullmatch(r"\w+(\.\w+)+[.:]\w+", text):
        return None
    name = f"{PACKAGE}.{text.removeprefix(f'{PACKAGE}.')}".replace(":", ".")
    # A bare module's name is as often a logger's, or a key of `sys.modules`.
    return name if name not in modules and name.rpartition(".")[0] in modules else None


def imported_names(source, package, modules):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from names_in_statement(node, package)
        elif isinstance(node, ast.Call):
            yield name_in_call(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield name_in_table(node.value, modules)


def import_graph(sources):
    """For each module, the modules of this package that it imports. `sources` has each file's text."""
    modules = {module_name(path) for path in sources}
    graph = {}
    for path, source in sources.items():
        importer, package = module_name(path), ".".join(path.parent.parts)
        imported = set()
        for name in filter(None, imported_names(source, package, modules)):
            if name.startswith(f"{PACKAGE}.custom_ops."):  # native code, below all the rest
                continue
            parts = name.split(".")
            prefixes = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
            if found := [prefix for prefix in prefixes if prefix in modules]:
                *parents, target = found
                imported.add(target)
                # The packages on the way run too, unless the importer is in them already.
                imported.update(parent for parent in parents if not f"{importer}.".startswith(f"{parent}."))
        graph[importer] = imported - {importer}
    return graph


def level(module):
    return ORDER.index(module.removeprefix(PACKAGE).lstrip(".").partition(".")[0])


def upward_imports(graph):
    return sorted(
        f"{importer} imports {imported}"
        for importer in graph
        for imported in graph[importer]
        if level(imported) > level(importer)
    )


def reachable_from(start, graph):
    reached, waiting = set(), [start]
    while waiting:
        new = graph[waiting.pop()] - reached
        reached |= new
        waiting.extend(new)
    return reached


def circular_imports(graph):
    """Every import that is part of a circle."""
    reachable = {module: reachable_from(module, graph) for module in graph}
    return sorted(
        f"{importer} imports {imported}"
        for importer in graph
        for imported in graph[importer]
        if importer in reachable[imported]
    )


@pytest.fixture(scope="module")
def graph():
    paths = sorted((ROOT / PACKAGE).rglob("*.py"))
    graph = import_graph({path.relative_to(ROOT): path.read_text() for path in paths})
    assert f"{PACKAGE}.core.recipe" in reachable_from(f"{PACKAGE}.nn", graph)
    return graph


def test_no_import_runs_upward(graph):
    assert upward_imports(graph) == []


def test_no_imports_form_a_circle(graph):
    assert circular_imports(graph) == []


@pytest.mark.parametrize(
    "source",
    [
        "import paddle_fp4.nn.layers",
        "from paddle_fp4.nn import layers",
        "from paddle_fp4.nn.layers import Linear",
        "from ..nn import layers",
        "def later():\n    from paddle_fp4.nn.layers import Linear",
        "if TYPE_CHECKING:\n    from paddle_fp4.nn.layers import Linear",
        "importlib.import_module('paddle_fp4.nn.layers')",
        "pkgutil.resolve_name(f'paddle_fp4.nn.layers:{name}')",
        "TABLE = {'linear': 'nn.layers.Linear'}",
        "HOOK = 'paddle_fp4.nn.layers:hook'",
    ],
)
def test_each_way_to_import_is_seen(source):
    graph = import_graph(
        {
            Path("paddle_fp4/core/recipe.py"): source,
            Path("paddle_fp4/nn/layers.py"): "from paddle_fp4.core.recipe import Recipe",
        }
    )
    upward = "paddle_fp4.core.recipe imports paddle_fp4.nn.layers"
    assert upward_imports(graph) == [upward]
    assert circular_imports(graph) == [upward, "paddle_fp4.nn.layers imports paddle_fp4.core.recipe"]
