"""Every public name has a real type, and a docstring with its arguments, its result and a working example."""

import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import typing

import paddle
import pytest

import paddle_fp4 as fp4

LAZY_PACKAGES = ["paddle_fp4", "paddle_fp4.nlp"]
MODULES = [*LAZY_PACKAGES, "paddle_fp4.compat.mc2", "paddle_fp4.compat.msamp"]
METHODS = [
    "paddle_fp4:AdamW.to_stock",
    "paddle_fp4:AdamW.use_fp8_gradients",
    "paddle_fp4:QuantizedTensor.dequantize",
    "paddle_fp4:Recipe.from_env",
    "paddle_fp4:Recipe.preset",
    "paddle_fp4.compat.mc2:MC2ColumnParallelCoreLinear.apply",
    "paddle_fp4.compat.msamp:FP4_QUANTIZER.apply_DGE_item",
    "paddle_fp4.compat.msamp:FP4_QUANTIZER.quantize_simulate_fp4_in_bf16",
]
NAMES = METHODS + [
    f"{module}:{name}"
    for module in MODULES
    for name in importlib.import_module(module).__all__
    if name != "__version__"
]


@pytest.mark.parametrize("package", LAZY_PACKAGES)
def test_a_type_checker_sees_each_lazy_name_and_no_other(monkeypatch, package):
    module = importlib.import_module(package)
    lazy = {name: getattr(module, name) for name in module.__all__}
    monkeypatch.setattr(typing, "TYPE_CHECKING", True)
    seen = runpy.run_path(module.__file__)
    # With a `__getattr__` in sight, a misspelt name would pass.
    assert "__getattr__" not in seen
    monkeypatch.undo()
    always_there = runpy.run_path(module.__file__).keys() - lazy.keys()
    assert {name: seen[name] for name in seen.keys() - always_there} == lazy


def signature_of(public):
    """None for a class that takes no arguments of its own."""
    if inspect.isclass(public) and not inspect.isfunction(public.__init__):
        return None
    return inspect.signature(public)


def missing_from_docstring(public):
    # Not `inspect.getdoc`, which would take a base class's.
    text = inspect.cleandoc(public.__doc__ or "")
    sections = dict(re.findall(r"^(\w+):\n((?:(?: +.*)?\n?)*)", text, re.M))
    missing = [] if ">>> " in sections.get("Example", "") else ["Example"]
    if (signature := signature_of(public)) is None:
        return missing
    # A dataclass may list its arguments as attributes.
    arguments = sections.get("Args", "") + sections.get("Attributes", "")
    described = re.findall(r"\w+", " ".join(re.findall(r"^    (\S[^:\n]*):", arguments, re.M)))
    missing += [name for name in signature.parameters if name not in ("self", *described)]
    returns = not inspect.isclass(public) and signature.return_annotation not in (None, "None")
    if returns and not sections.keys() & {"Returns", "Yields"}:
        missing.append("Returns")
    return missing


@pytest.mark.parametrize("name", NAMES)
def test_a_docstring_has_its_arguments_its_result_and_an_example(name):
    assert missing_from_docstring(pkgutil.resolve_name(name)) == []


def test_what_a_docstring_lacks_is_seen():
    def function(x, bias) -> int:
        """Add a bias.

        Args:
            x: It gets the bias: all of it.
        """

    assert missing_from_docstring(function) == ["Example", "bias", "Returns"]


@pytest.mark.parametrize("name", NAMES)
def test_an_example_runs(tmp_path, monkeypatch, name):
    """Lines marked `+SKIP` need several ranks, a library or a model. They are only compiled."""
    monkeypatch.chdir(tmp_path)
    text = pkgutil.resolve_name(name).__doc__
    test = doctest.DocTestParser().get_doctest(text, {"paddle": paddle, "fp4": fp4}, name, name, 0)
    for example in test.examples:
        compile(example.source, name, "exec")
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert test.examples and not result.failed, "".join(report)
