"""A study's runs. Each is named by a hash of its experiment, so any study that needs the same one finds it."""

import re
from dataclasses import dataclass

from ...modeling.data.budget import Budget, mean_epochs
from ...modeling.optim import defaults
from ...recipes.fields import JsonDict
from ...recipes.schema import Recipe
from ...recipes.syntax import flatten
from ...storage.formats.dataset import Dataset
from ...storage.run.folder import Run
from ...storage.run.provenance import Provenance, Trial
from ...storage.run.study import Study, experiment_id
from ...storage.workspace import Workspace
from ..launch.supervisor import final_job
from ..runs.create import create_run
from ..runs.fork import create_fork, plan_sibling
from ..runs.init_model import find_init_model, rate_by_size
from ..runs.spec import RunSpec, fork_named_by, resolve_new, resolve_stored

_MAX_NAME_BYTES = 150


@dataclass(frozen=True)
class TrialRun:
    """A run of a study."""

    spec: RunSpec
    label: str

    @property
    def run(self) -> Run:
        return self.spec.run

    def divergence(self) -> str | None:
        """Return how it diverged, if it did. Another attempt would do the same."""
        attempt = self.run.last_attempt()
        ending = attempt.read().ending if attempt else None
        return ending.reason if ending and ending.cause == "diverged" else None

    def has_work_left(self) -> bool:
        return final_job(self.run) is not None and not self.divergence()

    def share_done(self) -> float:
        attempt = self.run.last_attempt()
        step = max((rank.step for rank in attempt.ranks()), default=0) if attempt else 0
        return step / max(1, self.run.total_steps)

    def summary(self) -> str:
        score = self.run.latest_metrics().get("val/bits_per_byte")
        return f"{self.label} finished" + (f", at {score:.3f} bits per byte on its validation text" if score else "")


def _what_decides_the_weights(recipe: Recipe) -> JsonDict:
    """Return the experiment, and what else of the recipe changes a result."""
    written = flatten(recipe.written())
    prefixes = (
        ("compute.", "eval.")
        if recipe.train.minutes
        else ("compute.precision", "checkpoint.average", "checkpoint.export")
    )
    settings = recipe.experiment(only_written=True) | {"defaults": defaults.VERSION}
    return settings | {key: value for key, value in written.items() if key.startswith(prefixes)}


def _starting_weights(recipe: Recipe, workspace: Workspace) -> JsonDict:
    """Return the hashes of any weights that a recipe starts from, and the rate that follows from their size."""
    if (init_dir := find_init_model(recipe, workspace)) is None:
        return {}
    paths = sorted(init_dir.glob("*.safetensors"))
    return {"weights": list(map(workspace.stat_cache.sha256, paths))} | rate_by_size(recipe, init_dir)


def _regularisation(recipe: Recipe, dataset: Dataset, workspace: Workspace) -> JsonDict:
    """Return the decay and the dropout that `auto` stands for, if the run would repeat its text."""
    steps = Budget(recipe, dataset, workspace).steps if recipe.task == "lm" else 0
    values = defaults.regularisation(recipe, steps, mean_epochs(recipe, dataset, steps))
    return {"regularisation": values} if values else {}


def find_or_create(
    recipe: Recipe, label: str, dataset: Dataset, study: Study, workspace: Workspace, varied: JsonDict | None = None
) -> TrialRun:
    """Return the run of this experiment. `varied` has any settings outside the experiment that set it apart."""
    fork = fork_named_by(recipe, workspace)
    if fork:
        start = {"fork": fork.manifest.uid}
    else:
        start = _starting_weights(recipe, workspace) | _regularisation(recipe, dataset, workspace)
    identity = experiment_id(_what_decides_the_weights(recipe) | start | (varied or {}), dataset)
    candidates = (Run(workspace.store, key) for key in workspace.store.list("runs", f"[!.]*-{identity}"))
    run = next((run for run in candidates if run.exists()), None)
    stem = re.sub(r"[^\w.=]+", "-", f"{recipe.name} {label}").lstrip(".-").encode()[:_MAX_NAME_BYTES]
    name = run.name if run else f"{stem.decode(errors='ignore')}-{identity}"
    recipe = recipe.with_values({"name": name, "checkpoint.keep": 1})
    trial = Trial(study=study.name)
    if run is None and fork:
        run = create_fork(plan_sibling(fork, recipe), None, workspace, trial)
    run = run or create_run(resolve_new(recipe, workspace, Provenance(trial=trial)), dataset)
    return TrialRun(resolve_stored(run, recipe), label)
