"""pyproject.toml declares each distribution that is imported, and none that is not."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.shell import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [
    ROOT / path for path in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]
DISTRIBUTIONS = packages_distributions()
OF_THE_USER = {"pandas", "polars"}
"""Imported only for a service whose own signature names them."""
FOR_PYARROW = {"python-dateutil"}


def names(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements} - {"headrace"}


REQUIRED = names(SETTINGS["project"]["dependencies"])
EXTRAS = {
    name: names(texts) for name, texts in SETTINGS["project"]["optional-dependencies"].items()
}
OPTIONAL = {name for extra in EXTRAS.keys() - {"test", "lint"} for name in EXTRAS[extra]}


def imported(folders, own=()):
    """Return a file that imports it for each distribution that any file does, even inside a function."""
    known = {*sys.stdlib_module_names, *(package.name for package in PACKAGES), *own}
    found = {}
    for file in (file for folder in folders for file in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules = [node.module]
            else:
                continue
            for module in {module.partition(".")[0] for module in modules} - known:
                distribution = DISTRIBUTIONS.get(module, [module])[0]
                found[canonicalize_name(distribution)] = str(file.relative_to(ROOT))
    return found


def undeclared(found, declared):
    return {name: file for name, file in found.items() if name not in declared}


def test_the_packages_declare_just_what_they_import():
    found = imported(PACKAGES)
    assert undeclared(found, REQUIRED | OPTIONAL | OF_THE_USER) == {}
    assert (REQUIRED | OPTIONAL) - found.keys() == FOR_PYARROW


def test_the_tests_declare_what_they_import():
    tests = ROOT / "tests"
    own = {path.stem for path in tests.rglob("*")}
    assert undeclared(imported([tests], own), REQUIRED | OPTIONAL | EXTRAS["test"]) == {}
