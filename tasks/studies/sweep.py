"""`lmkiln sweep`: a run for each setting and seed, and the ranking of the settings."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from ...errors import InputError, KilnError
from ...modeling.data.batch import Array
from ...modeling.data.budget import Budget
from ...recipes import syntax
from ...recipes.fields import JsonDict
from ...recipes.schema import EXPERIMENT, Recipe
from ...storage import files
from ...storage.formats.dataset import Dataset
from ...storage.run.study import Study
from ...storage.workspace import Workspace
from ..evaluate.text_scores import DocumentBits
from ..runs import create, status
from ..runs.init_model import with_inherited
from ..tracking import charts
from . import common_text, ranking
from .ranking import Ranked, Scored
from .trials import TrialRun, find_or_create

log = logging.getLogger(__name__)

MAX_RUNS = 1000
_HEADING = "# Written by `lmkiln sweep`, which replaces this file while this line is here."
_NOT_BY_PREFERENCE = (
    "This ranks by the likelihood of the chosen replies, which may be best where the least was learnt. "
    "`lmkiln status` has each run's preference accuracy."
)
_UNSWEEPABLE = {
    "seed": "use --seeds",
    "name": "each run gets its own",
    "checkpoint.keep": "each run keeps one",
    "task": "the runs would have no text in common",
    "data.reverse": "the runs would have no text in common",
}


class Setting(NamedTuple):
    """One value of each swept key, as the schema reads them, and the recipe that has them."""

    values: JsonDict
    recipe: Recipe


class SweptRun(TypedDict):
    """One run of a sweep."""

    name: str
    setting: JsonDict
    seed: int
    state: status.RunState
    bits_per_byte: float | None
    """On the common text."""


class SweepReport(TypedDict):
    """What `lmkiln sweep --json` prints."""

    name: str
    runs: list[SweptRun]
    ranking: list[Ranked]
    best: JsonDict
    decisive: bool
    verdict: str
    text: dict[str, int]
    """The `documents` and the `bytes` that were scored."""
    warnings: list[str]
    recipe: str
    """The path of the recipe with the best setting."""
    chart: str
    mlflow_run_id: str | None


def _parse_over(over: Sequence[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for argument in over:
        key, _, text = argument.partition("=")
        key = ".".join(syntax.key_parts(key))
        if key in _UNSWEEPABLE:
            raise InputError(f"--over {key}: {_UNSWEEPABLE[key]}")
        if key.partition(".")[0] == "then":
            raise InputError(f"--over {key}: a sweep trains the first stage; sweep a later one by its run's name")
        if key in values:
            raise InputError(f"--over {key} stands twice; give all of its values at once")
        values[key] = syntax.split_values(text, f"--over {key} (a value with * or other signs goes in quotes)")
        if not (key and values[key]):
            raise InputError(f"--over {argument}: write it as KEY=A,B, such as train.optimizer.lr=0.01,0.02")
    return values


def grid(recipe: Recipe, over: Sequence[str], seeds: int) -> list[Setting]:
    """Return a Setting for each combination of the `KEY=A,B` values. Refuse any that makes no valid recipe."""
    values = _parse_over(over)
    if (count := seeds * math.prod(map(len, values.values()))) > MAX_RUNS:
        raise InputError(f"that is {count:,} runs, and a sweep takes up to {MAX_RUNS:,}")
    settings: list[Setting] = []
    for texts in product(*values.values()):
        varied = recipe.with_overrides([f"{key}={text}" for key, text in zip(values, texts, strict=True)])
        tree = varied.model_dump(mode="json")
        setting = Setting({key: syntax.lookup(tree, key) for key in values}, varied)
        if any(setting.recipe == earlier.recipe for earlier in settings):
            raise InputError(f"--over: {charts.describe(setting.values)} is the same recipe as another setting")
        settings.append(setting)
    return settings


def best_recipe_file(recipe: Recipe, name: str) -> Path:
    """Return where the best recipe is to go, or refuse that name."""
    output = recipe.folder / name
    if output.resolve().parent != recipe.folder.resolve():
        raise InputError(f"--output: give a file's name. It goes in {recipe.folder}, where the recipe's paths start")
    _require_replaceable(output)
    return output


def _require_replaceable(output: Path) -> None:
    """Refuse to write the best recipe over a file that no sweep wrote."""
    if output.exists() and not (output.is_file() and output.read_bytes().startswith(_HEADING.encode())):
        raise InputError(f"{output} exists, and is not a sweep's; remove it, or give another --output")


class Sweep:
    """The steps of a sweep before its runs are trained, and after."""

    def __init__(self, recipe: Recipe, over: Sequence[str], seeds: int, workspace: Workspace) -> None:
        self.settings = grid(recipe, over, seeds)
        keys = sorted(self.settings[0].values)
        self.study = Study.named(workspace.store, recipe.name, "sweep", files.digest([recipe.name, keys])[:10])
        self._title = f"{recipe.name}: sweep over {', '.join(keys)}"
        self._recipe = recipe
        self._seeds = range(recipe.seed, recipe.seed + seeds)
        self._workspace = workspace
        self._trials: list[list[TrialRun]] = []  # by setting and seed
        self._warnings = [_NOT_BY_PREFERENCE] if recipe.task_spec.needs_reference else []

    def create_trials(self, datasets: Sequence[Dataset]) -> list[TrialRun]:
        """Find or create the runs, given each setting's data. All settings' first seeds come first."""
        workspace = self._workspace
        prepared = [(setting.recipe, dataset) for setting, dataset in zip(self.settings, datasets, strict=True)]
        self._text = common_text.choose(prepared, workspace)
        self.study.create(self._title, self._recipe.tracking.experiment)
        warnings = []
        for setting, dataset in zip(self.settings, datasets, strict=True):
            completed = with_inherited(setting.recipe, workspace)
            warnings += create.warnings(completed, dataset, Budget(completed, dataset, workspace))
            self._trials.append([self._trial(setting, seed, dataset) for seed in self._seeds])
        for warning in dict.fromkeys(warnings):
            log.warning("%s", warning)
        trials = [trial for of_seed in zip(*self._trials, strict=True) for trial in of_seed]
        common_text.assign(self._text, [trial.run for trial in trials], workspace)
        return trials

    def _trial(self, setting: Setting, seed: int, dataset: Dataset) -> TrialRun:
        label = f"{charts.describe(setting.values)} seed={seed}"
        others = {key: value for key, value in setting.values.items() if key.partition(".")[0] not in EXPERIMENT}
        recipe = setting.recipe.with_overrides([f"seed={seed}"])
        return find_or_create(recipe, label, dataset, self.study, self._workspace, others)

    def conclude(self, errors: Mapping[str, str], output: str) -> SweepReport:
        """Rank the settings, and write the chart, the best recipe and the report. `errors` are by run."""
        bits, sizes = self._read_scores()
        if not bits:
            cause = next(iter(errors.values()), None) or self._trials[0][0].divergence()
            raise KilnError(f"none of the sweep's runs has finished. The first: {cause}")
        results = [self._result(*pair, bits, errors) for pair in zip(self.settings, self._trials, strict=True)]
        ranked = ranking.rank(results, sizes)
        best = ranked[0]
        if best["failure"]:
            raise KilnError(f"no setting has finished with all of its seeds. The first: {best['failure']}")
        self._write_recipe(
            next(setting.recipe for setting in self.settings if setting.values is best["setting"]), Path(output)
        )
        report: SweepReport = {
            "name": self._recipe.name,
            "runs": [
                {
                    "name": trial.run.name,
                    "setting": setting.values,
                    "seed": trial.given.seed,
                    "state": status.state(trial.run),
                    "bits_per_byte": float(bits[name].sum() / sizes.sum())
                    if (name := trial.run.name) in bits
                    else None,
                }
                for setting, trials in zip(self.settings, self._trials, strict=True)
                for trial in trials
            ],
            "ranking": ranked,
            "best": best["setting"],
            "decisive": ranking.is_decisive(ranked),
            "verdict": _verdict(ranked),
            "text": {"documents": len(sizes), "bytes": int(sizes.sum())},
            "warnings": [*ranking.edge_warnings(ranked), *self._text.notes, *self._warnings],
            "recipe": output,
            "chart": str(self.study.save_chart(charts.ranking(self._title, ranked))),
            "mlflow_run_id": None,
        }
        self.study.report.write(report)
        return report

    def _read_scores(self) -> tuple[dict[str, Array], Array]:
        """Return each scored run's bits on each document, and the documents' bytes. Only what all scored counts."""
        digest = common_text.digest_of(self._text)
        records = {trial.run.name: trial.run.scores.read({}) for trials in self._trials for trial in trials}
        records = {name: record for name, record in records.items() if record.get("text") == digest}
        if not records:
            return {}, np.zeros(0)
        scores = [
            DocumentBits(record["bits"], record["bytes"], record["unknown_tokens"]) for record in records.values()
        ]
        aligned, notes = self._text.align(scores)
        self._warnings += notes
        if any(score.unknown_tokens for score in aligned):
            self._warnings.append("Some runs have no token for some characters of the text, which flatters them.")
        return {name: score.bits for name, score in zip(records, aligned, strict=True)}, aligned[0].bytes

    @staticmethod
    def _result(
        setting: Setting, trials: list[TrialRun], bits: Mapping[str, Array], errors: Mapping[str, str]
    ) -> Scored:
        for trial in trials:
            if divergence := trial.divergence():
                return Scored(setting.values, None, f"{trial.run.name} diverged: {divergence}", diverged=True)
        for name in (trial.run.name for trial in trials):
            if name not in bits:
                return Scored(setting.values, None, errors.get(name, f"{name} has no score"))
        return Scored(setting.values, np.stack([bits[trial.run.name] for trial in trials]))

    @staticmethod
    def _write_recipe(recipe: Recipe, output: Path) -> None:
        """Write it under a name of its own, since the recipe's may be taken by a run with other settings."""
        _require_replaceable(output)
        stem = recipe.name.encode()[:190].decode(errors="ignore")
        suffix = files.digest(create.experiment_settings(recipe, only_written=True))[:4]
        name = json.dumps(f"{stem}-best-{suffix}", ensure_ascii=False)
        tree = recipe.with_overrides([f"name={name}"]).model_dump(mode="json", exclude_unset=True)
        files.write_text(output, f"{_HEADING}\n{syntax.dump(tree)}")


def _verdict(ranked: Sequence[Ranked]) -> str:
    best = charts.describe(ranked[0]["setting"])
    rivals = ranking.rivals(ranked)
    if len(ranked) == 1:
        return f"{best} is the only setting"
    if ranking.is_decisive(ranked):
        return f"{best} is decisively the best"
    if len(ranked[0]["by_seed"]) == 1:
        return (
            f"{best} is ahead, but one seed cannot be decisive: the intervals cover only the choice of documents. "
            "--seeds 3 adds the runs that would tell"
        )
    if all(rival["failure"] for rival in rivals):
        return f"not decisive: {best} is ahead, but some runs failed. The same command tries them again"
    rivals = [rival for rival in rivals if not rival["failure"]]
    others = "; ".join(charts.describe(rival["setting"]) for rival in rivals[:3]) + ("; and more" * (len(rivals) > 3))
    return f"not decisive: {best} is ahead, but cannot be told from {others}"
