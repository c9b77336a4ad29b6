"""The small images install only a dependency group, and CI builds none of them."""

import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest
from packaging.utils import canonicalize_name

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
GROUPS = tomllib.loads(PYPROJECT.read_text())["dependency-groups"]


def members(group):
    for entry in GROUPS[group]:
        yield from [entry] if isinstance(entry, str) else members(entry["include-group"])


@pytest.mark.parametrize("service", ["gateway", "scheduler"])
def test_a_service_imports_only_what_its_group_installs(service):
    packages = f"stanchion_{service}", "stanchion_shared"
    graph = grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)
    upstream = graph.find_upstream_modules(packages[0], as_package=True)
    imported = {module.partition(".")[0] for module in upstream}
    installed = {*members(service), "pydantic-core"}  # which is part of pydantic
    providers = packages_distributions()
    missing = {
        module
        for module in imported - {*packages, *sys.stdlib_module_names}
        if installed.isdisjoint(map(canonicalize_name, providers[module]))
    }
    assert not missing
