"""The stubs, which mypy checks calls against, say what the compiled modules do."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import spcli

PACKAGE = Path(spcli.__file__).parent

# From pybind11's spelling of a type to the stubs'.
SPELLINGS = [
    (r"typing\.SupportsInt( \| typing\.SupportsIndex)?", "int"),
    (r"typing\.SupportsFloat( \| typing\.SupportsIndex)?", "float"),
    (r"typing\.Annotated\[numpy\.typing\.ArrayLike, numpy\.\w+\]", "NDArray[Any]"),
    (r"numpy\.(typing\.NDArray|ndarray)(\[numpy\.\w+\])?", "NDArray[Any]"),
    (r'typing\.Annotated\[(.+?), "FixedSize\(\d\)"\]', r"\1"),
    (r"\b(\w+\.)+(?=[A-Za-z])", ""),
    (r"\b(self: \w+(, )?|arg\d+: )", ""),
    (r"\bobject\b", "Any"),
]


def compiled_signature(function):
    text = function.__doc__.splitlines()[0].removeprefix(function.__name__)
    for pattern, replacement in SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def compiled_signatures(module):
    found = {}
    for name, value in vars(module).items():
        if inspect.isbuiltin(value):
            found[name] = compiled_signature(value)
        elif inspect.isclass(value):
            found[name] = "class"
            for member, method in vars(value).items():
                if "(self: " in (getattr(method, "__doc__", None) or ""):
                    found[f"{name}.{member}"] = compiled_signature(method)
    return found


def stub_signature(function):
    given = [each.annotation for each in function.args.posonlyargs if each.arg != "self"]
    types = ", ".join(re.sub(r"Callable\[.*", "Callable", ast.unparse(each)) for each in given)
    return f"({types}) -> {ast.unparse(function.returns)}"


def stub_signatures(*files):
    found = {}
    for node in (node for file in files for node in ast.parse(file.read_text()).body):
        if isinstance(node, ast.FunctionDef):
            found[node.name] = stub_signature(node)
        elif isinstance(node, ast.ClassDef):
            name = node.name.replace("Operations", "Device")
            found[name] = "class"
            for method in node.body:
                if isinstance(method, ast.FunctionDef) and not method.decorator_list:
                    found[f"{name}.{method.name}"] = stub_signature(method)
    return found


@pytest.mark.parametrize("name", ["_core", "_cuda"])
def test_the_stub_has_the_modules_names_and_types(name):
    module = pytest.importorskip(f"spcli.{name}")
    stubs = PACKAGE / "_operations.pyi", PACKAGE / f"{name}.pyi"
    assert stub_signatures(*stubs) == compiled_signatures(module)
