"""The arguments that several commands share, as objects."""

from argparse import Namespace
from pathlib import Path

from ..recipes.schema import Recipe
from ..storage.workspace import Workspace
from ..tasks.runs.resume import require_not_renamed


def load_recipe(args: Namespace) -> Recipe:
    """Return the recipe that RECIPE names, with `--set` applied: a file, or a run's stored recipe by name or path."""
    path = Path(args.recipe)
    workspace = Workspace(args.workspace)
    run = workspace.run(path.resolve().parent.name if path.is_file() else str(args.recipe))
    if run.exists() and (not path.is_file() or path.resolve() == run.recipe_file.resolve()):
        require_not_renamed(run)
        return run.located_recipe().with_overrides(args.set)
    return Recipe.load(path, args.set)
