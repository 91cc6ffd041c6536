"""`lmkiln sweep`: a run for each setting and seed, and the ranking of the settings."""

import logging
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError, KilnError
from ...modeling.data.batch import Array
from ...modeling.data.budget import Budget
from ...recipes import syntax
from ...recipes.fields import JsonDict
from ...recipes.schema import EXPERIMENT, Recipe
from ...storage import files
from ...storage.formats.dataset import Dataset
from ...storage.run.study import Ranked, Study, SweepReport, SweptRun, TrialScores
from ...storage.workspace import Workspace
from ..evaluate import intervals
from ..runs import create, status
from ..runs.fork import create_fork, plan_sibling
from ..runs.spec import fork_named_by, resolve_new
from ..tracking import charts
from . import common_text
from .trials import TrialRun, find_or_create

log = logging.getLogger(__name__)

MAX_RUNS = 1000
_LEVEL = 0.975  # with 2 or 3 seeds, Welch's 95% interval is too narrow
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
        self.specs = [resolve_new(setting.recipe, workspace) for setting in self.settings]
        self.fork = fork_named_by(recipe, workspace)
        """The fork that is swept, if it is one. All runs then branch where it does, on its data."""
        keys = sorted(self.settings[0].values)
        self.study = Study.named(workspace.store, recipe.name, "sweep", files.digest([recipe.name, keys])[:10])
        self._title = f"{recipe.name}: sweep over {', '.join(keys)}"
        self._recipe = recipe
        self._seeds = range(recipe.seed, recipe.seed + seeds)
        self._workspace = workspace
        self._trials: list[list[TrialRun]] = []  # by setting and seed
        self._warnings = [_NOT_BY_PREFERENCE] if recipe.task == "dpo" else []

    def create_trials(self, datasets: Sequence[Dataset]) -> list[TrialRun]:
        """Find or create the runs, given each setting's data. All settings' first seeds come first."""
        workspace = self._workspace
        prepared = [(setting.recipe, dataset) for setting, dataset in zip(self.settings, datasets, strict=True)]
        self._text = common_text.choose(prepared, workspace)
        self.study.create(self._title, self._recipe.tracking.experiment)
        self._trials = []
        warnings = []
        for setting, spec, dataset in zip(self.settings, self.specs, datasets, strict=True):
            warnings += create.data_warnings(spec.recipe, dataset, Budget(spec.recipe, dataset, workspace))
            self._trials.append([self._trial(setting, seed, dataset) for seed in self._seeds])
        for warning in dict.fromkeys(warnings):
            log.warning("%s", warning)
        trials = [trial for of_seed in zip(*self._trials, strict=True) for trial in of_seed]
        common_text.assign(self._text, [trial.run for trial in trials], workspace.store)
        return trials

    def _trial(self, setting: Setting, seed: int, dataset: Dataset) -> TrialRun:
        label = f"{charts.describe(setting.values)} seed={seed}"
        others = {key: value for key, value in setting.values.items() if key.partition(".")[0] not in EXPERIMENT}
        recipe = setting.recipe.with_values({"seed": seed})
        return find_or_create(recipe, label, dataset, self.study, self._workspace, others)

    def conclude(self, errors: Mapping[str, str], output: str) -> SweepReport:
        """Rank the settings, and write the chart, the best recipe and the report. `errors` are by run."""
        bits, sizes = self._read_scores(errors)
        scored = []
        failed = []
        runs = []
        for setting, trials in zip(self.settings, self._trials, strict=True):
            if failure := _failure(setting, trials, bits, errors):
                failed.append(failure)
            else:
                scored.append((setting.values, np.stack([bits[trial.run.name] for trial in trials])))
            for seed, trial in zip(self._seeds, trials, strict=True):
                name = trial.run.name
                score = bits[name].sum() / sizes.sum() if name in bits else None
                state = status.state(trial.run)
                runs.append(SweptRun(name=name, setting=setting.values, seed=seed, state=state, bits_per_byte=score))
        ranked = rank(scored, sizes, failed)
        best = ranked[0]
        if best.failure:
            raise KilnError(f"no setting has finished with all of its seeds. The first: {best.failure}")
        best_recipe = _renamed(next(setting.recipe for setting in self.settings if setting.values == best.setting))
        _require_replaceable(Path(output))
        if self.fork and not self._workspace.run(best_recipe.name).exists():  # or the recipe would start from scratch
            create_fork(plan_sibling(self.fork, best_recipe), None, self._workspace)
        files.write_text(Path(output), f"{_HEADING}\n{syntax.dump(best_recipe.written())}")
        report = SweepReport(
            name=self._recipe.name,
            runs=runs,
            ranking=ranked,
            best=best.setting,
            decisive=is_decisive(ranked),
            verdict=_verdict(ranked),
            text={"documents": len(sizes), "bytes": int(sizes.sum())},
            warnings=[*edge_warnings(ranked), *self._text.notes, *self._warnings],
            recipe=output,
            chart=str(self.study.save_chart(charts.ranking(self._title, ranked))),
        )
        self.study.report.write(report.model_dump())
        return report

    def _read_scores(self, errors: Mapping[str, str]) -> tuple[dict[str, Array], Array]:
        """Return each scored run's bits on each document, and the documents' bytes. Only what all scored counts."""
        digest = common_text.digest_of(self._text)
        stored = {trial.run.name: TrialScores.read(trial.run) for trials in self._trials for trial in trials}
        scores = {name: scored for name, scored in stored.items() if scored and scored.text == digest}
        if not scores:
            cause = next(iter(errors.values()), None) or self._trials[0][0].divergence()
            raise KilnError(f"none of the sweep's runs has finished. The first: {cause}")
        aligned = self._text.align(list(scores.values()))
        self._warnings += aligned.notes
        if any(scored.unknown_tokens for scored in scores.values()):
            self._warnings.append("Some runs have no token for some characters of the text, which flatters them.")
        return dict(zip(scores, aligned.bits, strict=True)), aligned.bytes


def _failure(
    setting: Setting, trials: list[TrialRun], scored: Container[str], errors: Mapping[str, str]
) -> Ranked | None:
    """Return the setting's entry in the ranking, if one of its runs has diverged or is not among the `scored`."""
    for trial in trials:
        if divergence := trial.divergence():
            return Ranked(setting=setting.values, failure=f"{trial.run.name} diverged: {divergence}", diverged=True)
    for name in (trial.run.name for trial in trials):
        if name not in scored:
            return Ranked(setting=setting.values, failure=errors.get(name, f"{name} has no score"))
    return None


def _renamed(recipe: Recipe) -> Recipe:
    """Return the best recipe under a name of its own, since its name may be taken by a run with other settings."""
    stem = recipe.name.encode()[:190].decode(errors="ignore")
    suffix = files.digest(recipe.experiment(only_written=True))[:4]
    return recipe.with_values({"name": f"{stem}-best-{suffix}"})


def rank(scored: Sequence[tuple[JsonDict, Array]], sizes: Array, failed: Sequence[Ranked] = ()) -> list[Ranked]:
    """Return the settings from the best to the worst, then those that failed, and last those that diverged.

    Each scored setting comes with its runs' bits, (seeds, documents). `sizes` has the bytes of each document.
    """
    scored = sorted(scored, key=lambda pair: pair[1].sum(1).mean())
    ranking: list[Ranked] = []
    for setting, bits in scored:
        difference = intervals.paired(bits, scored[0][1], sizes)
        by_seed = bits.sum(1) / sizes.sum()
        entry = Ranked(
            setting=setting, bits_per_byte=by_seed.mean(), by_seed=by_seed.tolist(), difference=difference.value
        )
        if ranking:
            entry.low, entry.high = difference.interval(_LEVEL)
        ranking.append(entry)
    return ranking + sorted(failed, key=lambda entry: entry.diverged)


def rivals(ranking: Sequence[Ranked]) -> list[Ranked]:
    """Return the settings that the best one has not surely beaten.

    The intervals need no correction for their number, nor for having picked the best, since the best is decisive only
    if every one of them is above zero (Hung and Fithian, 2019).
    """
    return [entry for entry in ranking[1:] if not entry.diverged and intervals.sign_of(entry.low, entry.high) < 1]


def is_decisive(ranking: Sequence[Ranked]) -> bool:
    """One seed never decides, since nothing then shows how much two runs of one setting differ."""
    return len(ranking) > 1 and len(ranking[0].by_seed) > 1 and not rivals(ranking)


def _verdict(ranking: Sequence[Ranked]) -> str:
    best = charts.describe(ranking[0].setting)
    if len(ranking) == 1:
        return f"{best} is the only setting"
    if is_decisive(ranking):
        return f"{best} is decisively the best"
    if len(ranking[0].by_seed) == 1:
        return (
            f"{best} is ahead, but one seed cannot be decisive: the intervals cover only the choice of documents. "
            "--seeds 3 adds the runs that would tell"
        )
    close = [charts.describe(rival.setting) for rival in rivals(ranking) if not rival.failure]
    if not close:
        return f"not decisive: {best} is ahead, but some runs failed. The same command tries them again"
    shown = close if len(close) <= 3 else [*close[:3], "and more"]
    return f"not decisive: {best} is ahead, but cannot be told from {'; '.join(shown)}"


def edge_warnings(ranking: Sequence[Ranked]) -> Iterator[str]:
    """Warn of each numeric key whose best value is the smallest or the largest that was tried."""
    for key, best in ranking[0].setting.items():
        values = {value for entry in ranking if type(value := entry.setting[key]) in (int, float)}
        if len(values) > 1 and type(best) in (int, float) and best and best in (min(values), max(values)):
            end, further = ("smallest", "smaller") if best == min(values) else ("largest", "larger")
            yield f"The best {key}, {best:g}, is the {end} that was tried. A {further} one may be better still."
