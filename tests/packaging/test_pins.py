import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def pins(name):
    lines = map(Requirement, (ROOT / "requirements" / name).read_text().splitlines())
    return {line.name: str(line.specifier).removeprefix("==") for line in lines}


def test_every_declared_dependency_has_a_pin_that_it_allows():
    project, pinned = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], pins("all.txt")
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    for wanted in map(Requirement, [*project["dependencies"], *extras]):
        if (name := canonicalize_name(wanted.name)) != project["name"]:
            assert wanted.specifier.contains(pinned[name]), f"{name}: run scripts/pin"


def test_the_core_is_pinned_to_the_versions_that_are_tested():
    assert pins("core.txt").items() < pins("all.txt").items()
