"""A copy of a deployed recipe in the workspace, with its filters' code, for workers that cannot see its file."""

import re
import shutil
from collections.abc import Iterator, Sequence
from modulefinder import ModuleFinder
from pathlib import Path

from ..errors import InputError
from ..recipes.schema import Recipe
from ..storage.formats import manifest
from ..storage.formats.manifest import Manifest
from ..storage.workspace import Workspace
from ..tasks.data.filters.registry import user_filter_file
from ..tasks.runs.spec import load_recipe

_FILE = "recipe.yaml"


class RecipeManifest(Manifest):
    """The manifest of `recipes/NAME`."""

    kind: str = "recipe"
    folder: str
    """Where the recipe's file was. Its paths are still relative to that."""


def _filter_code(recipe: Recipe) -> Iterator[Path]:
    """Yield the filters' files that lie beside the recipe, and those there that they import."""
    finder = ModuleFinder([str(recipe.folder)])
    sources = (source for stage in recipe.stages() for source in stage.data.sources)
    for name in (name for source in sources for name in source.filters):
        path = user_filter_file(name, recipe.folder)
        if path == recipe.folder.joinpath(*name.partition(":")[0].split(".")).with_suffix(".py"):  # or it is installed
            finder.run_script(str(path))
            yield path
    for module in finder.modules.values():
        if file := getattr(module, "__file__", None):
            yield Path(file)


def store_recipe(path: Path, recipe: Recipe, workspace: Workspace) -> str:
    """Return what a deployment is to have as its `recipe`: the file's path, or the URL of a stored copy."""
    if workspace.store.is_shared(path):
        return str(path.resolve())
    key = f"recipes/{recipe.name}"
    copies = {file.relative_to(recipe.folder).as_posix(): file for file in _filter_code(recipe)} | {_FILE: path}
    with workspace.store.publish(key) as staging_dir:
        for name, original in copies.items():
            (staging_dir / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, staging_dir / name)
        entries = {name: manifest.file_entry(staging_dir / name) for name in copies}
        manifest.write(staging_dir, RecipeManifest(folder=str(recipe.folder), files=entries))
    return f"{workspace.location}/{key}/{_FILE}"


def given_recipe(recipe: str | Recipe, overrides: Sequence[str], workspace: Workspace) -> Recipe:
    """Return a flow's recipe. It may also be the location of a stored copy, or of a run's recipe."""
    in_workspace = rf"{re.escape(workspace.location)}/(runs|recipes)/([^/]+)/{_FILE}"
    stored = re.fullmatch(in_workspace, recipe) if isinstance(recipe, str) else None
    if stored and stored[1] == "runs":
        return workspace.existing_run(stored[2]).located_recipe().with_overrides(overrides)
    if not stored or Path(stored[0]).is_file():
        return load_recipe(recipe, overrides, workspace)
    folder = workspace.store.fetch(f"recipes/{stored[2]}")
    if not (folder / _FILE).exists():
        raise InputError(f"there is no {recipe}; run `lmkiln deploy` again")
    original_folder = Path(manifest.require(folder, RecipeManifest).folder)
    return Recipe.load(folder / _FILE, overrides).moved_to(original_folder, code_folder=folder)
