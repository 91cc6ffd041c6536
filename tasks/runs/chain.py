"""A recipe's later stages, its `then`: their runs, and how to check them before the first has begun."""

from collections.abc import Iterator
from typing import NamedTuple

from ...errors import InputError
from ...recipes.model import PretrainedConfig
from ...recipes.schema import Recipe
from ...storage.run.folder import Parent, Provenance, Run
from ...storage.workspace import Workspace
from .init_model import with_inherited


class Stage(NamedTuple):
    """A later stage. Neither of its runs need exist."""

    recipe: Recipe
    run: Run
    earlier: Run
    provenance: Provenance
    """All but `after`."""
    stand_in: Recipe | None
    """While the earlier run has not finished: this stage on a model and a tokenizer like those that it will get."""

    def require_current(self) -> None:
        """Refuse a run that did not start from today's earlier one."""
        after = self.run.manifest.after if self.run.exists() else None
        if self.run.exists() and not (after and self.earlier.exists() and after.uid == self.earlier.manifest.uid):
            raise InputError(
                f"the run {self.run.name!r} did not start from the run that is now {self.earlier.name!r}. "
                f"`lmkiln delete` it, or use --set then.{self.provenance.stage}.name=NEW"
            )

    def start(self) -> Provenance:
        """Return the new run's whole provenance, once the earlier one has finished."""
        earlier = self.earlier
        after = Parent(name=earlier.name, uid=earlier.manifest.uid, step=earlier.total_steps)
        return self.provenance.model_copy(update={"after": after})


def _stand_in(stage: Recipe, earlier: Recipe) -> Recipe:
    """Return a stage's recipe as if it began where `earlier` does."""
    tree = stage.model_dump(mode="json", exclude_unset=True)
    if isinstance(earlier.model, PretrainedConfig):
        tree["model"]["path"] = earlier.model.path
    else:
        tree["model"] = earlier.model.model_dump(exclude_unset=True) | tree["model"]
        tree["model"]["init_from"] = earlier.model.init_from
    tree["tokenizer"] = earlier.tokenizer.model_dump(exclude_unset=True)
    return stage.rewritten(tree, [f"train.optimizer.kind={stage.optimizer_kind}"])


def later_stages(recipe: Recipe, workspace: Workspace, first_run: Run | None = None) -> Iterator[Stage]:
    """Yield the stages after the recipe's own run, or after a refresh of it."""
    generation = first_run.manifest.generation if first_run else 1
    earlier = first_run or workspace.run(recipe.name)
    earlier_recipe = recipe
    for config, stage_recipe in zip(recipe.then, recipe.later_stages(earlier.name, generation), strict=True):
        provenance = Provenance(stage=config.name, model_name=f"{recipe.name}.{config.name}", generation=generation)
        stand_in = None if earlier.is_finished() else _stand_in(stage_recipe, with_inherited(earlier_recipe, workspace))
        stage = Stage(stage_recipe, workspace.run(stage_recipe.name), earlier, provenance, stand_in)
        yield stage
        earlier = stage.run
        earlier_recipe = stand_in or stage_recipe
