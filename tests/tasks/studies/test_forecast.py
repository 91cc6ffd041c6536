"""The ladder and its law, on published and made-up losses."""

import math
import random

import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.recipes.model import GPTConfig
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.studies import ladder, scaling_law
from lmkiln.tasks.studies.forecast import Forecast
from lmkiln.tasks.studies.ladder import Rung
from lmkiln.tasks.studies.scaling_law import Point, Unsupported
from lmkiln.tasks.tracking import mlflow_store
from lmkiln.tasks.tracking.tracker import Tracker
from support import created, write_recipe
from support.training import train


def chinchilla(size, tokens):
    """Hoffmann and others' law, as Besiroglu and others (2024) fitted it again."""
    return 1.8172 + 482.01 / (size / 6) ** 0.3478 + 2085.43 / tokens**0.3658


@pytest.fixture(scope="module")
def large():
    shapes = ladder.family(GPTConfig(width=1024, layers=16, kv_heads=4, context=1024).resolved(32768))
    return Rung(shapes[0], 20_000, 256), shapes


def points_of(rungs, loss):
    return [Point(rung.shape.token_flops, rung.tokens, loss(rung.shape.token_flops, rung.tokens)) for rung in rungs]


@pytest.mark.parametrize(("share", "usual_error"), [(0.01, 0.06), (0.1, 0.03), (0.25, 0.03)])
def test_a_ladder_keeps_to_its_share_and_foresees_a_published_law_through_noise(large, share, usual_error):
    target, shapes = large
    rungs = ladder.design(target, shapes, share)
    assert 0.95 * share < sum(rung.flops for rung in rungs) / target.flops <= share
    (real,) = points_of([target], chinchilla)
    dice = random.Random(0)
    errors, covered = [], []
    for _ in range(100):
        points = points_of(rungs, lambda *run: chinchilla(*run) * dice.lognormvariate(0, 0.002))
        law, margin = scaling_law.fit_with_margin(points, real)
        errors.append(abs(math.log(law(real) / real.loss)))
        covered.append(errors[-1] < math.log1p(margin))
    assert sorted(errors)[50] < usual_error
    assert sum(covered) >= 95


def test_a_ladder_that_misses_its_own_largest_runs_gives_a_wider_interval_and_then_none(large):
    points = points_of(ladder.design(*large, 0.1), chinchilla)
    (real,) = points_of(large[:1], chinchilla)

    def margin(surprise):
        return scaling_law.fit_with_margin([points[0]._replace(loss=points[0].loss * surprise), *points[1:]], real)[1]

    assert margin(0.96) > 1.2 * margin(1)
    with pytest.raises(Unsupported, match="so badly"):
        margin(0.9)
    with pytest.raises(Unsupported, match="do not get better"):
        scaling_law.fit_with_margin([own._replace(loss=1 / own.loss) for own in points], real)
    with pytest.raises(Unsupported, match="6 finished runs"):
        scaling_law.fit_with_margin(points[:6], real)


def test_repeated_text_counts_for_less_and_at_most_sixteen_times():
    worth = [scaling_law.effective_tokens(100 * epochs, epochs) for epochs in (0.5, 1, 4, 1000)]
    assert worth == pytest.approx([50, 100, 372.6, 1640], abs=0.1)


@pytest.mark.parametrize("sizes", [{"width": 96, "heads": 6, "kv_heads": 2}, {"width": 50, "heads": 5, "moe": {}}])
def test_every_model_of_a_family_is_valid(sizes):
    shapes = ladder.family(GPTConfig(**sizes).resolved(300))
    assert [GPTConfig(**shape.config.model_dump()) for shape in shapes] == [shape.config for shape in shapes]
    assert shapes[1].token_flops < shapes[0].token_flops / 3 < shapes[-1].token_flops / 9


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"task": "sft"}, "fine-tuning"),
        ({"train": {"steps": None, "minutes": 1}}, "length"),
        ({}, "cannot support"),
        ({"model": {"width": 16}}, "cannot support"),
    ],
)
def test_what_cannot_be_forecast_is_refused_before_any_run(tmp_path, sections, said):
    recipe, home = Recipe.load(write_recipe(tmp_path, **sections)), Workspace(tmp_path / "workspace")
    with pytest.raises(InputError, match=said):
        ladder.check_forecastable(recipe)
        Forecast(recipe, prepare(recipe, home).dataset, 0.1, home)
    assert home.runs() == []


def test_a_forecast_names_the_best_size_warns_of_repeats_and_meets_its_real_run_in_mlflow(tmp_path, monkeypatch):
    monkeypatch.setattr(ladder, "MIN_STEPS", 1)
    sections = {"model": {"width": 64, "layers": 1}, "train": {"steps": 30, "batch_size": 512}, "eval": {"every": 99}}
    recipe, home = Recipe.load(write_recipe(tmp_path, **sections)), Workspace(tmp_path / "workspace")
    dataset = prepare(recipe, home).dataset
    planned = Forecast(recipe, dataset, 0.25, home)
    trials = planned.create_trials()
    assert "it has 0 finished runs" in planned.conclude({}).verdict
    for trial, rung in zip(trials, planned._rungs, strict=True):  # only more tokens help these
        trial.run.metrics.append(rung.steps, 1, {"val/bits_per_byte": 5 * planned._point_of(rung).tokens ** -0.1})
    with monkeypatch.context() as patch:
        patch.setattr(type(trials[0].run), "is_finished", lambda _: True)
        report = planned.conclude({}).model_dump()
    assert report["bits_per_byte"], report["verdict"]
    assert report["best_size"]["width"] < 64
    assert "The run would read 'prose'" in report["warnings"][0]

    run = created(recipe.with_values({"seed": 5}), home)
    train(run)
    export_final_model(run)
    assert Tracker(run, home).try_to_send()
    client = mlflow_store.connect(home)
    (logged,) = client.search_runs([client.get_experiment_by_name("lmkiln").experiment_id])
    metrics = logged.data.metrics
    assert metrics["forecast/high"] == report["bits_per_byte"]["high"]
    assert metrics["forecast/error"] == pytest.approx(
        report["bits_per_byte"]["value"] / metrics["val/bits_per_byte"] - 1
    )
    assert "forecast.png" in {own.path for own in client.list_artifacts(logged.info.run_id)}
