"""Reading a benchmark's file, as people save it."""

import csv
import gzip
import io
import json
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.recipes import benchmarks
from lmkiln.recipes.benchmarks import BenchmarkConfig
from lmkiln.storage.cache import Cache
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.benchmarks import questions, shapes
from lmkiln.tasks.data.benchmarks.stage import load_questions
from support import Prepared, command_json, write_jsonl, write_recipe
from support.web import commit_id

QUIZ = [
    {"question": "Where is the café?", "choices": ["left, then on", "right"], "answer": 1},
    {"question": "Who sang?", "choices": ["Ann", "Bo", "Cy"], "answer": 0},
]


def read(path, name="quiz", **keys):
    config = BenchmarkConfig(name=name, files=path.name, **keys)
    found = load_questions(config, path.parent, Workspace(path.parent / "workspace"))
    return [(question.options, question.answer) for question in found]


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "row", "options", "answer"),
    [
        ("q", QUIZ[0], [("Question: Where is the café?\nAnswer:", c) for c in (" left, then on", " right")], 1),
        ("q", {"context": "He", "choices": ["ran", "run"], "answer": "b"}, [("He", " ran"), ("He", " run")], 1),
        ("q", {"Context": "One, two,", "continuation": "three"}, [("One, two,", " three")], 0),
        ("q", {"context": "One,", "continuation": " two"}, [("One,", " two")], 0),
        ("q", {"sentence_good": "He ran.", "sentence_bad": "He run."}, [("", " He ran."), ("", " He run.")], 0),
        ("lambada", {"text": "One, two, three"}, [("One, two,", " three")], 0),
        (
            "q",
            {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
            [("Question: Q?\nAnswer:", " x"), ("Question: Q?\nAnswer:", " y")],
            1,
        ),
        (
            "q",
            {"goal": "G", "sol1": "x", "sol2": "y", "label": 0},
            [("Question: G\nAnswer:", " x"), ("Question: G\nAnswer:", " y")],
            0,
        ),
        (
            "q",
            {"activity_label": "Tea", "ctx_a": "[header] Boil [title] Pour.", "ctx_b": "then HE", "label": "1"}
            | {"endings": ["sips. [step] Ah.", "waits."]},
            [("Tea: Boil. Pour. Then he", " sips. Ah."), ("Tea: Boil. Pour. Then he", " waits.")],
            1,
        ),
        (
            "q",
            {"sentence": "Al beat Bo, so _ was sad.", "option1": "Al", "option2": "Bo", "answer": "2"},
            [("Al beat Bo, so Al", " was sad."), ("Al beat Bo, so Bo", " was sad.")],
            1,
        ),
    ],
)
def test_each_shape_gets_the_harnesss_prompt(tmp_path, name, row, options, answer):
    assert read(write_jsonl(tmp_path / "q.jsonl", [row]), name) == [(options, answer)]


@pytest.mark.parametrize(
    ("context", "choice", "whole"),
    [
        ("She fired the ", "jug", "She fired the jug"),
        ("She fired the", " jug", "She fired the jug"),
        ("She fired the  ", "  jug", "She fired the jug"),
        ("", " jug", " jug"),
        ("if hot:\n    ", "wait()", "if hot:\n    wait()"),
        ("if hot:\n\t", "wait()", "if hot:\n\twait()"),
        ("if hot:\n", "    wait()", "if hot:\n    wait()"),
        ("if hot:\n  ", "  wait()", "if hot:\n    wait()"),
        ("if hot:", "\n    wait()", "if hot:\n    wait()"),
    ],
)
def test_a_joint_has_one_space_or_the_rows_own_indentation(tmp_path, context, choice, whole):
    rows = [{"context": context, "continuation": choice}, {"context": context, "choices": [choice, "x"], "answer": 0}]
    for options, _ in read(write_jsonl(tmp_path / "q.jsonl", rows)):
        assert "".join(options[0]) == whole
        assert options[0][1][0].isspace()


def test_only_the_hubs_shapes_keep_a_second_space_as_the_harness_does(tmp_path):
    rows = [
        {"question": "Q", "choices": [" x", "y"], "answer": 0},
        {"sentence_good": " x", "sentence_bad": "y"},
        {"question": "Q", "choices": {"text": [" x", "y"], "label": ["A", "B"]}, "answerKey": "A"},
        {"goal": "G", "sol1": " x", "sol2": "y", "label": 0},
        {"activity_label": "Tea", "ctx_a": "Boil.", "ctx_b": "", "endings": ["[step] x", "y"], "label": 0},
    ]
    found = read(write_jsonl(tmp_path / "q.jsonl", rows))
    assert [options[0][1] for options, _ in found] == [" x", " x", "  x", "  x", "  x"]


@pytest.mark.parametrize(("context", "is_kept"), [("She fired the", True), ("She fired the ", False)])
def test_questions_of_the_first_version_are_read_again_only_if_a_joint_is_wrong(
    tmp_path, monkeypatch, context, is_kept
):
    path = write_jsonl(tmp_path / "q.jsonl", [{"context": context, "continuation": "jug"}])
    config = BenchmarkConfig(name="quiz", files=path.name)
    workspace = Workspace(tmp_path / "workspace")
    first = replace(questions.job(config, tmp_path, workspace), version=1)
    with monkeypatch.context() as patch:
        patch.setattr(shapes, "_after", shapes._as_in_harness)
        Cache(workspace).lookup(first).build()
    assert (questions.job(config, tmp_path, workspace).key == first.key) == is_kept
    assert read(path) == [([("She fired the", " jug")], 0)]


def test_every_format_gives_the_same_questions(tmp_path):
    expected = read(write_jsonl(tmp_path / "q.jsonl", QUIZ))
    as_json = [row | {"choices": json.dumps(row["choices"])} for row in QUIZ]
    contents = {
        "q.json": json.dumps(QUIZ, indent=1).encode("utf-8-sig"),
        "q.jsonl.gz": gzip.compress((tmp_path / "q.jsonl").read_bytes()),
        "pandas.csv": as_csv(QUIZ).encode(),
        "excel.csv": as_csv(as_json, delimiter=";").encode("utf-8-sig"),
        "letters.csv": as_csv([row | {"answer": "BA"[n]} for n, row in enumerate(QUIZ)]).encode(),
        "texts.tsv": as_csv([row | {"answer": row["choices"][row["answer"]]} for row in QUIZ], delimiter="\t").encode(),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    pq.write_table(pa.Table.from_pylist(QUIZ), tmp_path / "q.parquet")
    assert all(read(tmp_path / name) == expected for name in (*contents, "q.parquet"))
    (tmp_path / "old.csv").write_bytes(as_csv(QUIZ).encode("cp1252"))
    assert read(tmp_path / "old.csv", encoding="cp1252") == expected


@pytest.mark.parametrize(
    "choices",
    [
        ["a jug", "a bowl"],
        ["it's hot", 'it is "cold"', "both ' \" \\", "1 2", "] [", "two\nlines"],
        [f"a choice that is long enough to be wrapped, number {number}" for number in range(4)],
        [1, -20, 300],
        list(range(1000, 1040)),
        [1.0, 2.5, -0.25],
        [1e-9, 1e9],
        [True, False],
    ],
)
def test_choices_that_went_through_numpy_into_csv_are_read(tmp_path, choices):
    pd.DataFrame([{"question": "Which?", "choices": choices, "answer": "B"}]).to_parquet(tmp_path / "q.parquet")
    pd.read_parquet(tmp_path / "q.parquet").to_csv(tmp_path / "q.csv", index=False)
    assert read(tmp_path / "q.csv") == read(tmp_path / "q.parquet")


def test_an_answer_that_a_spreadsheet_has_capitalised_is_found(tmp_path):
    row = {"question": "Is it so?", "choices": ["False", "True"], "answer": "TRUE"}
    assert [answer for _, answer in read(write_jsonl(tmp_path / "q.jsonl", [row]))] == [1]


def test_an_answer_that_can_be_read_in_two_ways_goes_by_the_other_rows_or_is_refused(tmp_path):
    sums = [{"question": "1+0?", "choices": ["1", "2"], "answer": "1"}]
    with pytest.raises(InputError, match=r"q\.jsonl, line 1: the answer may be an index or the choice's text"):
        read(write_jsonl(tmp_path / "q.jsonl", sums))
    with pytest.raises(InputError, match="may be an index or the choice's text"):
        read(write_jsonl(tmp_path / "q.jsonl", [{"question": "1+2?", "choices": [1, 2, 3, 4], "answer": 3}]))
    for other, expected in (({"answer": "9"}, [0, 1]), ({"answer": "0"}, [1, 0])):
        rows = [*sums, {"question": "4+5?", "choices": ["8", "9"], **other}]
        assert [answer for _, answer in read(write_jsonl(tmp_path / "q.jsonl", rows))] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (QUIZ[0] | {"answer": 2}, "the answer '2' is none of the 2 choices"),
        (QUIZ[0] | {"answer": -1}, "the answer '-1' is none"),
        (QUIZ[0] | {"answer": "C"}, "the answer 'C' is none"),
        (QUIZ[0] | {"answer": None}, "the answer '' is none"),
        (QUIZ[0] | {"choices": "left or right"}, "`choices` is not a list"),
        (QUIZ[0] | {"choices": ["left", " "]}, "a choice that is blank"),
        (QUIZ[0] | {"question": ""}, "`question` is blank"),
        (QUIZ[0] | {"question": "\ud800"}, "lone surrogate"),
        (QUIZ[0] | {"context": "A passage."}, "both `context` and `question`"),
        ({"question": "Q", "options": ["a", "b"], "answer": 0}, "has the columns 'question', 'options', 'answer'; a"),
        ([1], "not a JSON object"),
    ],
)
def test_a_faulty_row_is_named_by_its_line(tmp_path, row, message):
    with pytest.raises(InputError, match=rf"q\.jsonl, line 3\b.*{message}"):
        read(write_jsonl(tmp_path / "q.jsonl", [*QUIZ, row]))


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no questions"):
        read(write_jsonl(tmp_path / "none.jsonl", []))
    with pytest.raises(InputError, match="too few for 2 shots"):
        read(write_jsonl(tmp_path / "q.jsonl", QUIZ), shots=2)
    monkeypatch.setattr(questions, "MAX_QUESTIONS", 1)
    with pytest.raises(InputError, match="line 2: a benchmark may have 1 rows"):
        read(tmp_path / "q.jsonl")


def test_the_short_forms_of_a_recipe(tmp_path):
    scored = ["lambada", "a=x/q.jsonl", "sets/my quiz.jsonl.gz", {"name": "b", "files": "b.csv", "shots": 2}]
    recipe = Recipe.load(write_recipe(tmp_path, eval={"benchmarks": scored}, data={"decontaminate": ["b", "piqa"]}))
    assert [(each.name, each.files) for each in (*recipe.eval.benchmarks, *recipe.data.decontaminate)] == [
        *[("lambada", []), ("a", ["x/q.jsonl"]), ("my-quiz", ["sets/my quiz.jsonl.gz"]), ("b", ["b.csv"])],
        *[("b", ["b.csv"]), ("piqa", [])],
    ]
    for overrides, message in (
        (["eval.benchmarks=mmlu"], "'mmlu' is none of lambada, hellaswag"),
        (["eval.benchmarks=[a/q.csv, b/q.csv]"], "two benchmarks are called 'q'"),
        (["data.sources.0.split=test"], "`task: lm` has no test"),
    ):
        with pytest.raises(InputError, match=message):
            recipe.with_overrides(overrides)
    with pytest.raises(InputError, match=r"eval\.benchmarks is for `task: lm` or `sft`"):
        Recipe.load(write_recipe(tmp_path, task="translation", eval={"benchmarks": ["piqa"]}))


def test_a_faulty_benchmark_is_refused_before_any_text_is_cleaned(tmp_path):
    write_jsonl(tmp_path / "q.jsonl", [QUIZ[0] | {"answer": 7}])
    with pytest.raises(InputError, match="line 1"):
        Prepared(tmp_path, eval={"benchmarks": ["q.jsonl"]})
    assert not (tmp_path / "workspace/cache/clean").exists()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


@pytest.mark.slow
def test_built_in_benchmarks_come_from_the_hub_at_their_revision_and_then_need_no_network(tmp_path, site, prefect):
    """The repositories are laid out as the real ones, which have a configuration for each folder."""

    def repository(split, **rows_by_folder):
        configs = [
            {"config_name": name, "data_files": [{"split": split, "path": f"{name}/{split}-*"}]}
            for name in rows_by_folder
        ]
        files = {f"{name}/{split}-00000-of-00001.parquet": parquet(rows) for name, rows in rows_by_folder.items()}
        return files | {"README.md": f"---\n{json.dumps({'configs': configs})}\n---\n".encode()}

    pair = {"sentence_good": "He ran.", "sentence_bad": "He run."}
    arc = {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}
    pinned = {
        "blimp": repository("train", anaphor=[pair] * 2, island=[pair] * 3),
        "arc_easy": repository("test", **{"ARC-Challenge": [arc], "ARC-Easy": [arc] * 4}),
    }
    for name, files in pinned.items():
        config = benchmarks.BUILT_IN[name]
        site.repos[config.path] = [files, {"README.md": b"a later commit"}]
        site.aliases[config.revision] = commit_id(files)
    write_recipe(tmp_path, eval={"benchmarks": list(pinned)})
    env = {"HF_ENDPOINT": site.url, "HF_HOME": str(tmp_path / "hf")}
    report = command_json(tmp_path, "prepare", env=env)
    assert {name: own["questions"] for name, own in report["benchmarks"].items()} == {"blimp": 5, "arc_easy": 4}
    site.repos.clear()
    assert all(job["cached"] for job in command_json(tmp_path, "prepare", env=env)["stages"])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"a": "b", "c": "d", "e": ' + "[" * 990 + "]" * 990 + "}", "nested more than 100 deep"),
        (json.dumps(QUIZ[0] | {"choices": f"[0x{'f' * 5000}, 1]"}), "a number of over 4,300 digits"),
    ],
    ids=["deep lists", "a huge number"],
)
def test_a_pathological_row_is_refused_by_its_line(tmp_path, line, said):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(QUIZ[0])}\n{line}\n")
    with pytest.raises(InputError, match=f"line 2: .*{said}"):
        read(tmp_path / "a.jsonl")


def test_brackets_that_are_never_closed_stay(tmp_path):
    scene = "[step] Stir. " + "[" * 500_000
    row = {"activity_label": "Tea", "ctx_a": scene, "ctx_b": "", "endings": ["a", "b"], "label": 0}
    write_jsonl(tmp_path / "a.jsonl", [row])
    ((options, _),) = read(tmp_path / "a.jsonl")
    assert options[0][0] == "Tea: Stir. " + "[" * 500_000
