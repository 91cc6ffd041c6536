import random
import shutil

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.data.refine.classifier import LinearModel
from lmkiln.tasks.manage import gc
from lmkiln.tasks.refresh.new_files import find_new_files
from lmkiln.tasks.runs import restore
from lmkiln.tasks.runs.check import Part, check
from lmkiln.tasks.runs.spec import resolve_new
from support import new_run, prose, read_back, write_jsonl, write_recipe
from support.pages import article, page
from support.training import train


def spam(count, seed=0):
    dice = random.Random(seed)
    words = ["buy", "cheap", "pills", "now", "click", "here", "win", "free", "casino", "bonus", "the", "and"]
    return [" ".join(dice.choices(words, k=50)) for _ in range(count)]


GOOD = prose(50, seed=1)


@pytest.fixture
def heap(tmp_path):
    write_jsonl(tmp_path / "good.jsonl", prose(40, seed=2))
    write_jsonl(tmp_path / "heap/a.jsonl", spam(100) + GOOD[:10])
    write_jsonl(tmp_path / "heap/b.jsonl", GOOD[10:] + spam(50, seed=1))
    return tmp_path


def test_the_model_is_a_logistic_regression_on_runs_of_four_bytes():
    texts = prose(30) + spam(60) + prose(5, seed=3) + spam(5, seed=3)
    counter = CountVectorizer(analyzer="char", ngram_range=(4, 4), lowercase=False, binary=True)
    matrix = normalize(counter.fit_transform(texts))
    reference = LogisticRegression(class_weight="balanced", solver="liblinear").fit(matrix[:90], np.arange(90) < 30)
    scores = LinearModel.fit(texts[:30], texts[30:90]).scores(texts[90:])
    assert scores == pytest.approx(reference.predict_proba(matrix[90:])[:, 1], abs=0.005)


def test_it_keeps_the_best_share_and_a_new_share_scores_nothing(heap):
    made = read_back(heap, "heap", classifier={"like": "good.jsonl", "keep": 0.25})
    assert (made.texts(), made.source.dropped, made.source.read) == (GOOD, {"classifier": 150}, 200)
    learnt = made.source.refinement.classifier
    assert (learnt.good, learnt.others, sum(learnt.histogram), learnt.accuracy > 0.8) == (40, 200, 200, True)
    assert [each.score >= learnt.threshold for each in learnt.near_the_cut] == [False] * 3 + [True] * 3
    fewer = read_back(heap, "heap", classifier={"like": "good.jsonl", "keep": 0.1})
    assert len(fewer.texts()) == 20
    assert {stage for stage, _ in fewer.work()} == {"select", "dedup", "tokenizer", "pack"}


@pytest.mark.parametrize("labels", [(True, False), ("Yes", "no"), (4.5, "1")])
def test_it_learns_from_labels(heap, labels):
    rows = [{"body": text, "grade": labels[number // 20]} for number, text in enumerate(prose(20) + spam(20, 5))]
    write_jsonl(heap / "graded.jsonl", rows)
    made = read_back(heap, "heap", classifier={"like": "graded.jsonl", "label": "grade", "text": "body", "keep": 0.25})
    assert (made.texts(), made.source.refinement.classifier.accuracy) == (GOOD, 1)


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (prose(3), {}, "has 3 different document"),
        ([{"text": "a", "grade": "fine"}], {"label": "grade"}, "line 1: `grade` is 'fine'; a label is"),
        ([{"text": text, "grade": 1} for text in prose(20)], {"label": "grade"}, "0 good and 20 bad"),
        (prose(60), {"label": "grade"}, "has no column 'grade'; its columns are 'text'"),
        ([{"body": "a"}], {}, "line 1: `text` is null or missing"),
    ],
)
def test_unfit_examples_are_refused(heap, rows, keys, message):
    write_jsonl(heap / "good.jsonl", rows)
    with pytest.raises(InputError, match=message):
        read_back(heap, "heap", classifier={"like": "good.jsonl", **keys})
    source = {"name": "s", "files": "heap", "classifier": {"like": "good.jsonl", **keys}}
    recipe = Recipe.load(write_recipe(heap, [source]))
    with pytest.raises(InputError, match=message):
        check(resolve_new(recipe, Workspace(heap / "unused")), Part.DATA)


def test_examples_in_html_are_warned_of_unless_they_are_extracted(heap):
    write_jsonl(heap / "good.jsonl", [page(article(seed)) for seed in range(12)])
    (warning,) = read_back(heap, "heap", classifier={"like": "good.jsonl"}).source.warnings
    assert warning.startswith("classifier.like: text with HTML markup")
    assert read_back(heap, "heap", classifier={"like": "good.jsonl", "extractor": "fast"}).source.warnings == []


def test_a_run_keeps_what_it_learnt_for_repairs_and_refreshes(heap):
    for name in ("a", "b"):
        path = heap / f"heap/{name}.jsonl"
        path.write_text(path.read_text().replace('"text": "', '"text": "Sign in\\n'))
    source = {"name": "s", "files": "heap", "boilerplate": True, "classifier": {"like": "good.jsonl", "keep": 0.25}}
    run = new_run(heap, [source], train={"steps": 2})
    train(run)
    workspace = Workspace(run.store)
    assert [path for path in gc._cache_garbage(workspace) if "datasets" not in path] == []

    (heap / "good.jsonl").unlink()
    for stage in ("clean", "boilerplate", "select", "pack"):
        shutil.rmtree(workspace.root / "cache" / stage)
    restore.restore_shards(run, workspace)
    assert restore.data_is_intact(run.dataset(), workspace)

    write_jsonl(heap / "heap/c.jsonl", [f"Sign in\n{text}" for text in (*prose(1, seed=7), *spam(1, seed=7))])
    plan = find_new_files(run.located_recipe(), run, lambda *_: False, workspace)
    new = prepare(plan.recipe, workspace, selections=plan.selections).dataset.sources["s new"]
    assert (new.edits, new.dropped, new.train.documents) == ({"lines removed, boilerplate": 2}, {"classifier": 1}, 1)
