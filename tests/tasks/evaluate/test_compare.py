"""`eval` and `compare`, through the command's own functions."""

import json
import lzma
import shutil

import pytest

from lmkiln.cli.main import run_command
from lmkiln.cli.parser import build_parser
from lmkiln.errors import InputError
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.evaluate.final_model import export_final_model
from support import dialogues, new_run, pairs, prose, quiz, write_jsonl
from support.families import write_base
from support.training import train

TEXT = [{"name": "prose", "files": "text.jsonl"}]


def call(folder, *arguments):
    """Return the command's result as JSON, and as text."""
    shown = []
    args = build_parser().parse_args([*map(str, arguments), f"--workspace={folder / 'workspace'}"])
    run_command(args, lambda *result: shown.extend(result))
    return json.loads(json.dumps(shown[0].model_dump(), allow_nan=False)), shown[1]


def trained(folder, name, sources=TEXT, steps=20, **sections):
    run = new_run(folder, sources, name=name, train={"steps": steps}, **sections)
    train(run)
    export_final_model(run)
    return run


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`short` has another tokenizer, and trains on some of what `long` holds out."""
    folder = tmp_path_factory.mktemp("compare")
    write_jsonl(folder / "text.jsonl", prose(400))
    write_jsonl(folder / "quiz.jsonl", quiz(60))
    scored = {"benchmarks": ["quiz.jsonl"], "max_tokens": 100_000, "every": 1000}
    trained(folder, "long", steps=60, data={"validation": 0.2}, eval=scored)
    trained(folder, "short", steps=10, tokenizer={"vocab_size": 280}, eval=scored)
    return folder


def test_the_longer_run_is_better_on_the_text_that_both_held_out(home):
    report, text = call(home, "compare", "short", "long")
    held_out = {run.name: run.dataset().sources["prose"].validation for run in Workspace(home / "workspace").runs()}
    assert report["text"] == {
        "documents": held_out["short"].documents,
        "bytes": held_out["short"].bytes,
        "left_out": held_out["long"].documents - held_out["short"].documents,
    }
    assert report["differs"].items() >= {"train.steps": [10, 60], "tokenizer.vocab_size": [280, 300]}.items()
    first, *others = report["comparisons"]
    assert (first["metric"], first["better"]) == ("val/bits_per_byte", "long")
    assert 0 < first["low"] < first["difference"] < first["high"]
    own = call(home, "eval", "short")[0]["metrics"]["val/bits_per_byte"]
    assert report["metrics"]["short"]["val/bits_per_byte"] == pytest.approx(own, rel=0.01)
    assert [each["metric"].split("/")[2] for each in others] == ["accuracy", "accuracy_norm", "bits_per_byte"]
    assert all(part in " ".join(text.split()) for part in ("long is better than short", "do not cover the seed"))
    assert "cannot know" not in text


def assert_one_number(folder, model, other, *arguments, metric="val/bits_per_byte"):
    """Return the report of `eval`, which must give the model the score that `compare` gives it."""
    report = call(folder, "eval", model, *arguments)[0]
    compared = call(folder, "compare", model, other, *arguments)[0]
    assert (compared["text"]["left_out"], compared["metrics"][model][metric]) == (0, report["metrics"][metric])
    return report


@pytest.mark.parametrize(
    ("names", "max_tokens"),
    [(["many.jsonl"], 10**5), (["many.jsonl"], 2500), (["novel.txt"], 3000), (["many.jsonl", "few.jsonl"], 2500)],
)
def test_eval_and_compare_give_one_number_for_one_text(home, names, max_tokens):
    write_jsonl(home / "many.jsonl", prose(60, seed=11) + prose(9, seed=11))
    write_jsonl(home / "few.jsonl", prose(2, seed=12))
    (home / "novel.txt").write_text("\n\n".join(prose(250, seed=13)))
    paths = [home / name for name in names]
    report = assert_one_number(home, "long", "short", f"--max-tokens={max_tokens}", "--data", *paths)
    assert list(report["baselines"])[1:] == [f"val/{path.stem}/bits_per_byte" for path in paths]


def test_a_run_cannot_be_told_from_its_export(home):
    export = shutil.copytree(home / "workspace/runs/long/export", home / "exported")
    report, text = call(home, "compare", "long", export, "short", "--limit=8")
    assert [each["better"] for each in report["verdicts"]] == [None, "long", str(export)]
    assert f"cannot tell long and {export} apart" in text


def test_given_text_is_used_only_where_nobody_trained_on_it(home):
    mixed = write_jsonl(home / "mixed.jsonl", prose(400)[:50] + prose(40, seed=5))
    report, _ = call(home, "compare", "short", "long", "--data", mixed, "--limit=2")
    trained_on = call(home, "eval", "short", "--data", mixed)[0]["overlap"]["documents"]
    assert (report["text"]["left_out"], report["text"]["documents"]) == (trained_on, 90 - trained_on)
    assert trained_on > 30


def test_of_a_foreign_model_it_cannot_know_and_one_long_text_is_paired_in_stretches(home):
    base = write_base(home / "base")
    (home / "book.txt").write_text("\n\n".join(prose(250, seed=6)) + "\n")  # in several chunks
    report, text = call(home, "compare", "long", base, "--data", home / "book.txt", "--limit=2")
    assert f"cannot know all that {base} was trained on" in " ".join(text.split())
    assert "only 1 document(s)" in text
    assert (report["text"]["bytes"], report["verdicts"][0]["better"]) == ((home / "book.txt").stat().st_size, "long")


def test_what_a_run_started_from_counts_as_trained_on(home):
    write_jsonl(home / "more.jsonl", prose(100, seed=7))
    trained(home, "later", [{"name": "more", "files": "more.jsonl"}], 2, model={"init_from": "long"}, tokenizer={})
    trained(home, "apart", [{"name": "more", "files": "more.jsonl"}], 2, data={"validation": 0})
    with pytest.raises(InputError, match=r"left out, since a run trained on them.*Give --data"):
        call(home, "compare", "later", "apart")
    seen = write_jsonl(home / "seen.jsonl", prose(400)[:50])
    assert call(home, "compare", "later", "apart", "--data", seen)[0]["text"]["left_out"] > 30


def test_chat_models_are_compared_on_replies_and_score_plain_text_too(tmp_path, caplog):
    write_jsonl(tmp_path / "text.jsonl", dialogues(150))
    trained(tmp_path, "few", steps=2, task="sft", model={"context": 400}, data={"validation": 0.3})
    trained(tmp_path, "many", steps=20, task="sft", model={"context": 400}, data={"validation": 0.3})
    report, _ = call(tmp_path, "compare", "few", "many")
    own = call(tmp_path, "eval", "many", "--max-tokens=100000")[0]["metrics"]["val/bits_per_byte"]
    assert (report["metrics"]["many"]["val/bits_per_byte"], report["verdicts"][0]["better"]) == (
        pytest.approx(own),
        "many",
    )
    plain = write_jsonl(tmp_path / "plain.jsonl", prose(5, seed=3))
    assert assert_one_number(tmp_path, "many", "few", "--data", plain)["metrics"]["val/bits_per_byte"] > 0

    too_long = [{"instruction": "Go on.", "output": text} for text in prose(2, seed=4, sentences=30)]
    assert_one_number(tmp_path, "many", "few", "--data", write_jsonl(tmp_path / "a.jsonl", dialogues(9, 4) + too_long))
    assert "2 conversations are left out" in caplog.text
    assert call(tmp_path, "eval", "many", "--data", write_jsonl(tmp_path / "b.jsonl", too_long))[0]["metrics"]
    assert "only their beginnings are scored" in caplog.text


def test_translation_models_get_the_paired_test(tmp_path, home):
    for name, steps in (("few", 1), ("many", 40)):
        trained(tmp_path, name, None, steps, task="translation", data={"test": 0.2}, eval={"beam": 1, "every": 99})
    report, text = call(tmp_path, "compare", "few", "many")
    many = Workspace(tmp_path / "workspace").run("many")
    assert report["metrics"]["many"]["val/chrf"] == pytest.approx(many.latest_metrics()["test/chrf"])
    assert [(each["metric"], "p_value" in each) for each in report["comparisons"]] == [
        ("val/bleu", True),
        ("val/chrf", True),
    ]
    assert "p = " in text
    unseen = [{"source": own["from"], "target": own["to"] + " X"} for own in pairs(6, 5)]
    given = write_jsonl(tmp_path / "given.jsonl", unseen)
    metrics = assert_one_number(tmp_path, "many", "few", "--data", given, metric="val/chrf")["metrics"]
    assert {"val/loss", "val/accuracy", "val/bleu", "val/given/bits_per_byte"} <= metrics.keys()
    with pytest.raises(InputError, match="only with others"):
        call(tmp_path, "compare", "few", home / "workspace/runs/long/export")
    with pytest.raises(InputError, match="gives no plain text a likelihood"):
        call(tmp_path, "eval", "few", "--benchmark", home / "quiz.jsonl")


def test_eval_gives_the_runs_own_scores_with_chance_and_each_answer(home):
    report, text = call(home, "eval", "long", "--benchmark", "quiz", "--answers", home / "answers.jsonl")
    status, status_text = call(home, "status", "long")
    assert report["metrics"] == {name: value for name, value in status["metrics"].items() if name.startswith("bench/")}
    answers = list(map(json.loads, (home / "answers.jsonl").read_text().splitlines()))
    assert [each["line"] for each in answers] == list(range(1, 61))
    assert sum(each["right"] for each in answers) / 60 == report["metrics"]["bench/quiz/accuracy"]
    score = "{bench/quiz/accuracy:.1%} ± ".format(**report["metrics"])
    card = (home / "workspace/runs/long/export/README.md").read_text()
    assert all(score in shown and "chance" in shown for shown in (text, status_text, card))
    assert all("questions share a passage with the training text" in shown for shown in (status_text, card))


def test_the_warning_of_overlap_follows_the_questions_and_not_their_name(home, caplog):
    other = write_jsonl(home / "other.jsonl", [{"question": "Up or down?", "choices": ["up", "down"], "answer": 0}])
    call(home, "eval", "long", "--benchmark", f"quiz={other}")
    assert "share a passage" not in caplog.text
    call(home, "eval", "long", "--benchmark", f"mine={home / 'quiz.jsonl'}")
    assert "share a passage" in caplog.text


def test_eval_sets_a_compressor_and_a_unigram_model_beside_bits_per_byte(home):
    texts = prose(60, seed=8)
    report, text = call(home, "eval", "long", "--data", write_jsonl(home / "fresh.jsonl", texts))
    baselines = report["baselines"]["val/bits_per_byte"]
    joined = "".join(texts).encode()
    assert baselines["xz"] == pytest.approx(8 * len(lzma.compress(joined)) / len(joined), rel=0.05)
    assert report["metrics"]["val/bits_per_byte"] < baselines["unigram"] < 5
    assert f"{baselines['unigram']:.4f}" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "long"], "two or more models"),
        (["compare", "long", "long"], "each once"),
        (["compare", "long", "shrot"], "there is no run called 'shrot'"),
        (["eval", "long", "--benchmark", "mmlu"], "give its file, as mmlu=FILE"),
        (["eval", "long", "--benchmark", "quiz", "quiz"], "two are called 'quiz'"),
        (["eval", "long", "--benchmark", "quiz", "--shots=60"], "too few for 60 shots"),
        (["eval", "long", "--shots=1"], "go with --benchmark"),
        (["eval", "long", "--benchmark=quiz", "--answers", __file__], "not there yet"),
    ],
)
def test_refusals(home, arguments, message):
    with pytest.raises(InputError, match=message):
        call(home, *arguments)


def test_the_chunks_of_a_held_out_stretch_are_one_document_and_lost_shards_come_back(tmp_path):
    (tmp_path / "book.txt").write_text("\n\n".join(prose(500)) + "\n")
    for name, steps in (("one", 1), ("other", 9)):
        run = trained(tmp_path, name, [{"name": "book", "files": "book.txt"}], steps, data={"validation": 0.3})
    assert len(run.dataset().sources["book"].held_out_chunks) > 1
    shutil.rmtree(tmp_path / "workspace/cache/pack")
    report, text = call(tmp_path, "compare", "one", "other")
    assert (report["text"]["documents"], report["verdicts"][0]["better"]) == (1, "other")
    assert "cannot know" not in text
