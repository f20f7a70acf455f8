"""The layering of the library's packages."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Lowest first. A package may import only those before it.
LAYERS = [
    "errors",
    "progress",
    "hardware",
    "contract",
    "engine",
    "prompts",
    "versions",
    "encoders",
    "runtime",
    "deciders",
    "data",
    "bulk",
    "evaluation",
    "tuning",
    "training",
    "learning",
    "api",
    "cli",
]
PACKAGE = Path(__file__).parents[1] / "compass"


def list_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("index", range(len(LAYERS)), ids=LAYERS)
def test_package_imports_neither_higher_layers_nor_the_server(index):
    files = [*PACKAGE.glob(f"{LAYERS[index]}/**/*.py"), *PACKAGE.glob(f"{LAYERS[index]}.py")]
    forbidden = (
        "ray.",
        "starlette.",
        "deployments.",
        *(f"compass.{p}." for p in LAYERS[index + 1 :]),
    )
    assert files
    imports = [(file.name, name) for file in files for name in list_imports(file)]
    assert [(file, name) for file, name in imports if f"{name}.".startswith(forbidden)] == []


def test_the_library_does_not_name_the_server_in_strings():
    pattern = re.compile(r"\bdeployments[./]|\bRAY_")
    assert [file.name for file in PACKAGE.rglob("*.py") if pattern.search(file.read_text())] == []


def test_every_package_is_listed_in_layers():
    assert {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"} == set(LAYERS)


@pytest.mark.parametrize(
    ("module", "dependency"),
    [
        ("compass.cli", "numpy"),
        ("compass.deciders.resolution", "torch"),
        ("compass.learning.control", "torch"),
        ("deployments.ingress.deployment", "torch"),
    ],
)
def test_module_does_not_import_a_heavy_dependency(module, dependency):
    code = f"import sys, {module}; sys.exit({dependency!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
