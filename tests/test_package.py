"""What the package needs. `.ci/wheel` checks the built wheel."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.manual import ROOT


def plain(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_every_imported_library_is_declared_with_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = sum((project["optional-dependencies"][extra] for extra in ("explore", "ray")), project["dependencies"])
    assert [requirement for requirement in required if ">=" not in requirement] == []
    source = "".join(path.read_text() for path in (ROOT / "tilebank").rglob("*.py"))
    imported = set(re.findall(r"^ *(?:import |from (?=[\w.]+ import ))(\w+)", source, re.MULTILINE))
    providers = packages_distributions()
    undeclared = [
        name
        for name in imported & providers.keys() - sys.stdlib_module_names - {"tilebank"}
        if set(map(plain, providers[name])).isdisjoint(map(plain, required))
    ]
    assert undeclared == [] and "torch" in imported
