"""Prints pip constraints that hold each dependency in pyproject.toml at its floor, for `make test-floors`."""

import re
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = "tensorboard", "wandb", "datasets", "parquet"


def floors():
    """Of all that users install. The tools that only tests need may be of any version."""
    optional = (line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra])
    for requirement in (*PROJECT["dependencies"], *optional):
        if not (found := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
            sys.exit(f"pyproject.toml: give {requirement} a floor, as NAME>=VERSION.")
        yield found.groups()


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in floors()), sep="\n")
