"""No module outside `paddle_api/` and `integrations/` names a private part of Paddle."""

import ast
import re
from pathlib import Path

import paddle
import pytest
from paddle.distributed.communication.group import Group

import paddle_fp4

PACKAGE = Path(paddle_fp4.__file__).parent
PRIVATE_MODULE = re.compile(r"paddle\.(base|framework\.core|(\w+\.)*_[A-Za-z]\w*)(\.|$)")
PRYING = {"currentframe", "f_back", "f_locals", "get_objects", "get_referrers", "getclosurevars", "_getframe"}
STANDARD_LIBRARY = {"_replace", "_asdict", "_fields", "_make", "_exit", "_option_string_actions"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


@pytest.fixture(scope="module")
def paddles():
    """Paddle's own private names, which a subclass of ours does not make ours by setting or overriding."""
    layer = paddle.nn.Linear(1, 1)
    owners = (layer, layer.weight, paddle.optimizer.AdamW(parameters=layer.parameters()), Group(0, 0, [0]))
    return {name for owner in owners for name in dir(owner) if is_private(name)}


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def offences(tree, ours):
    """Any underscore attribute counts as Paddle's, unless it is among `ours`."""
    for node in ast.walk(tree):
        paths, names = [], []
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
            names = [alias.name for alias in node.names if alias.name in PRYING]
        elif isinstance(node, ast.Attribute):
            paths, names = [ast.unparse(node)], [node.attr]
        elif isinstance(node, ast.ClassDef):
            names = [member.name for member in node.body if isinstance(member, ast.FunctionDef)]
        elif isinstance(node, ast.Call) and re.search(
            "(get|set|has|del)attr|import_", ast.unparse(node.func)
        ):
            paths = names = [x.value for x in node.args[:2] if isinstance(getattr(x, "value", None), str)]
        found = [path for path in paths if PRIVATE_MODULE.match(path)]
        found += [name for name in names if name in PRYING or (is_private(name) and name not in ours)]
        yield from (f"{node.lineno}: {name}" for name in found[:1])


def test_no_other_module_names_a_private_part_of_paddle(paddles):
    trees = {
        path: ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in ("paddle_api", "integrations")
    }
    ours = {name for tree in trees.values() for name in defined(tree)} | STANDARD_LIBRARY
    found = set()
    for path, tree in trees.items():
        # No class in core/ derives from one of Paddle's, so what a module there sets is its own.
        own = set(defined(tree)) if path.is_relative_to(PACKAGE / "core") else set()
        found |= {f"{path.relative_to(PACKAGE)}:{x}" for x in offences(tree, (ours - paddles) | own)}
    assert len(trees) > 100 and not found, "\n".join(sorted(found))


@pytest.mark.parametrize(
    "source",
    [
        "from paddle.base import core",
        "from paddle import _C_ops",
        "import paddle.base.framework",
        "paddle.base.core.globals()",
        "paddle._C_ops.full",
        "x._is_initialized()",
        "fleet.fleet._user_defined_strategy",
        "getattr(layer, '_forward_pre_hooks')",
        "importlib.import_module('paddle.base')",
        "self._dtype = 'float32'",
        "class Ours(Layer):\n def _apply(self): ...",
        "inspect.currentframe()",
        "from gc import get_objects",
    ],
)
def test_each_kind_of_private_access_is_seen(paddles, source):
    tree = ast.parse(source)
    assert list(offences(tree, set(defined(tree)) - paddles))
