"""`lmkiln forecast`: a recipe's bits per byte, predicted from a ladder of small runs."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from ...errors import InputError
from ...modeling.common import MAX_USEFUL_EPOCHS
from ...modeling.data.budget import Budget
from ...recipes.model import GPTConfig
from ...recipes.schema import Recipe
from ...storage.formats.dataset import Dataset
from ...storage.run.folder import Run
from ...storage.run.study import BestSize, ForecastReport, Prediction, RungReport, Study, forecast_id
from ...storage.workspace import Workspace
from ..runs import create
from ..tracking import charts
from . import ladder, scaling_law
from .ladder import Rung
from .scaling_law import Law, Point, Unsupported
from .trials import TrialRun, find_or_create

log = logging.getLogger(__name__)

_SIZE_RANGE = 4  # the best size is sought within this factor of the recipe's


def _rung_report(rung: Rung, run: Run) -> RungReport:
    return RungReport(
        name=run.name,
        width=rung.shape.config.width,
        layers=rung.shape.config.layers,
        parameters=rung.shape.parameters,
        tokens=rung.tokens,
        flops=rung.flops,
        bits_per_byte=run.latest_metrics()["val/bits_per_byte"] if run.is_finished() else None,
    )


class Forecast:
    """The steps of a forecast before its ladder is trained, and after."""

    def __init__(self, recipe: Recipe, dataset: Dataset, share: float, workspace: Workspace) -> None:
        if not any(split.tokens for split in dataset.validation().values()):
            raise InputError("the recipe holds out no text, so there is nothing to forecast; set data.validation")
        config = create.resolve_model(recipe, dataset.vocab_size)
        assert isinstance(config, GPTConfig)
        self._budget = Budget(recipe, dataset, workspace)
        self._shapes = ladder.family(config)
        self._target = Rung(self._shapes[0], self._budget.steps, recipe.train.batch_size)
        self._rungs = ladder.design(self._target, self._shapes, share)
        self._recipe = recipe
        self._dataset = dataset
        self._workspace = workspace
        self._trials: list[TrialRun] = []
        identity = forecast_id(recipe.experiment(only_written=True), dataset)
        self.study = Study.named(workspace.store, recipe.name, "forecast", identity)

    def create_trials(self) -> list[TrialRun]:
        """Find or create the ladder's runs."""
        self.study.create(f"{self._recipe.name}: forecast", self._recipe.tracking.experiment)
        for warning in create.data_warnings(self._recipe, self._dataset, self._budget):
            log.warning("%s", warning)
        dataset = self._dataset.model_copy(update={"benchmarks": {}})
        scored_on = {"eval.max_tokens": self._recipe.eval.max_tokens}
        self._trials = []
        for rung in self._rungs:
            recipe = ladder.recipe_of(rung, self._recipe, self._target)
            label = f"width={rung.shape.config.width} steps={rung.steps}"
            self._trials.append(find_or_create(recipe, label, dataset, self.study, self._workspace, scored_on))
        return self._trials

    def conclude(self, errors: Mapping[str, str]) -> ForecastReport:
        """Fit the law, and write the chart and the report. `errors` are by run."""
        failures = [errors.get(trial.run.name) or trial.divergence() for trial in self._trials]
        report = ForecastReport(
            name=self._recipe.name,
            flops=self._target.flops,
            share=sum(rung.flops for rung in self._rungs) / self._target.flops,
            ladder=[_rung_report(rung, trial.run) for rung, trial in zip(self._rungs, self._trials, strict=True)],
            warnings=[*self._repeat_warnings(), *(f"A run is left out: {text}" for text in failures if text)],
        )
        try:
            self._predict(report)
        except Unsupported as cause:
            report.verdict = f"This ladder cannot support a forecast: {cause}. A larger --share may."
        report.chart = str(self.study.save_chart(charts.forecast(report)))
        self.study.report.write(report.model_dump())
        return report

    def _point(self, size: float, tokens: float, loss: float = 0) -> Point:
        """Return a run as the law sees it: the tokens that repeat a source count for less."""
        sources = self._budget.phase.sources
        shares = np.array([source.weight for source in sources]) / sum(source.weight for source in sources)
        epochs = [self._budget.source_epochs[source.name] * tokens / self._target.tokens for source in sources]
        return Point(size, sum(map(scaling_law.effective_tokens, shares * tokens, epochs)), loss)

    def _point_of(self, rung: Rung, loss: float = 0) -> Point:
        return self._point(rung.shape.token_flops, rung.tokens, loss)

    def _predict(self, report: ForecastReport) -> None:
        """Add the law's findings to the report, or raise Unsupported."""
        scored = list(zip(self._rungs, report.ladder, strict=True))
        points = [self._point_of(rung, loss) for rung, rung_report in scored if (loss := rung_report.bits_per_byte)]
        target = self._point_of(self._target)
        law, margin = scaling_law.fit_with_margin(points, target)
        value = law(target)
        low = value / (1 + margin)
        high = value * (1 + margin)
        report.bits_per_byte = Prediction(value=value, low=low, high=high)
        report.verdict = (
            f"{self._recipe.name} should reach {value:.3f} bits per byte ({low:.3f} to {high:.3f}). "
            f"The ladder took {report.share:.0%} of its FLOPs."
        )
        for rung, rung_report in scored:
            rung_report.fitted = law(self._point_of(rung))
        report.best_size = self._best_size(law, value, margin)
        for part in np.geomspace(self._rungs[-1].flops / self._target.flops, 1, 24).tolist():
            point = self._point(part**0.5 * self._target.shape.token_flops, part**0.5 * self._target.tokens)
            report.curve.append((part * self._target.flops, law(point)))

    def _best_size(self, law: Law, predicted: float, margin: float) -> BestSize:
        target = self._target
        options = [
            Rung(shape, max(1, round(target.steps * target.shape.token_flops / shape.token_flops)), target.batch_size)
            for shape in self._shapes
            if 1 / _SIZE_RANGE <= shape.token_flops / target.shape.token_flops <= _SIZE_RANGE
        ]
        best = min(options, key=lambda option: law(self._point_of(option)))
        config = best.shape.config
        value = law(self._point_of(best))
        decisive = predicted / value - 1 > margin
        verdict = "The recipe's model is the best size for its FLOPs."
        if best.shape is not target.shape:
            verdict = (
                f"For the same FLOPs, width {config.width} with {config.layers} layers for {best.steps:,} steps should "
                f"do best, at {value:.3f}{'' if decisive else ', but that gain is within the error of the law'}."
            )
        sizes = {"width": config.width, "layers": config.layers, "parameters": best.shape.parameters}
        return BestSize(**sizes, steps=best.steps, bits_per_byte=value, decisive=decisive, verdict=verdict)

    def _repeat_warnings(self) -> Iterator[str]:
        for name, epochs in self._budget.source_epochs.items():
            if epochs > MAX_USEFUL_EPOCHS:
                yield (
                    f"The run would read {name!r} {epochs:.1f} times. Beyond {MAX_USEFUL_EPOCHS}, a repetition teaches "
                    "much less, and the model may overfit, which no short run shows: expect worse than the forecast."
                )
