"""Print the lowest version that pyproject.toml allows of each dependency, as a constraints file.

They are pins, and no hint to the resolver, so that a floor which cannot be installed beside the others is an error.
"""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["test"]):
    floors = [each.version for each in requirement.specifier if each.operator == ">="]
    if not floors:
        raise SystemExit(f"{requirement.name} has no floor in pyproject.toml; give it one with >=.")
    print(f"{requirement.name}=={floors[0]}")
