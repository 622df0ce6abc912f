"""Recipes, for `stagelm fit --config NAME`."""

from pathlib import Path

from stagelm.errors import StagelmError

RENAMED = {"scan-fast": "scan", "shakespeare-long": "shakespeare"}  # their runs resume under the old names


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    if not (path := recipes().get(RENAMED.get(name, name))):
        raise StagelmError(f"--config {name} is no file, and none of the recipes: {', '.join(recipes())}.")
    return path
