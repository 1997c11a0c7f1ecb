"""Print pip constraints that hold each dependency at its lower bound in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        bound = re.match(r"([\w.-]+)[^;]*>=\s*([\w.]+)", requirement)
        # CI has one CPU build of torch, and any other version would fetch gigabytes of CUDA.
        if bound and bound[1] != "torch":
            print(f"{bound[1]}=={bound[2]}")
