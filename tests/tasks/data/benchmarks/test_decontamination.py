"""Keeping benchmarks and fixed held-out sets out of the training text."""

import random
import shutil
import textwrap

import pytest

from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data import report
from lmkiln.tasks.data.benchmarks.letters import MIN_LETTERS, RUN_LETTERS, PassageFinder
from lmkiln.tasks.manage import gc
from lmkiln.tasks.runs.restore import data_is_intact, restore_shards
from support import Prepared, assert_restores_from_its_files, dialogues, first_rules, new_run, prose, write_jsonl

LONG = "Which of these instruments would a geologist use to measure the tremors of a distant earthquake?"
SHORT = "What melts the glacier's ice?"
QUIZ = [
    {"question": LONG, "choices": ["a seismograph", "a ruler"], "answer": 0},
    {"question": SHORT, "choices": ["sunlight", "wind"], "answer": 0},
    {"question": "Why?", "choices": ["no", "yes"], "answer": 0},
]
TEXT = [{"name": "s", "files": "s.jsonl"}]


@pytest.mark.parametrize("seed", range(5))
def test_the_finder_agrees_with_a_plain_search(seed):
    dice = random.Random(seed)
    base = "".join(dice.choices("ab", k=600))

    def cut(longest):
        start = dice.randrange(len(base))
        return base[start : start + dice.randint(0, longest)]

    def spaced(letters):
        return "".join(dice.choice([each, each.upper(), f"{each} ", f"-\n{each}"]) for each in letters)

    passages = [cut(90) for _ in range(40)]
    texts = [cut(70) + cut(70) for _ in range(700)]
    expected = set()
    for number, passage in enumerate(passages):
        runs = [passage[start : start + RUN_LETTERS] for start in range(max(1, len(passage) - RUN_LETTERS + 1))]
        if len(passage) >= MIN_LETTERS:
            expected |= {(index, number) for index, text in enumerate(texts) if any(run in text for run in runs)}
    found = PassageFinder(list(map(spaced, passages))).find(list(map(spaced, texts)))
    assert sorted(zip(found.texts.tolist(), found.passages.tolist(), strict=True)) == sorted(expected) != []


@pytest.mark.parametrize(
    ("passage", "copy"),
    [
        ("Die Straße führt zum großen Bahnhof", "DIE STRASSE FU\u0308HRT ZUM GROSSEN BAHNHOF"),
        ("the first fine well-known office", "The ﬁrst ﬁne well known of\u00adﬁce"),
        ("Где находится ближайшая станция?", "где находится\nближайшая станция"),
        ("光合作用需要哪些条件？", "光合作用 需要，哪些条件"),
    ],
)
def test_other_scripts_and_spellings(passage, copy):
    found = PassageFinder([passage]).find(["Nothing here.", "", f"So: {copy} and on"])
    assert (found.texts.tolist(), found.offsets.tolist()) == ([2], [4])
    assert not len(PassageFinder([]).find([copy]).texts)


def contaminated(folder):
    texts = prose(200)
    texts[10] += f" {textwrap.fill(LONG[20:].upper(), 17)} So they say."
    texts[20] = f"what melts the glaciers ice {texts[20]}"
    texts[30] += " Why? No."
    write_jsonl(folder / "s.jsonl", texts)
    write_jsonl(folder / "quiz.jsonl", QUIZ)
    return texts


def test_documents_with_a_question_are_dropped_counted_and_shown(tmp_path):
    texts = contaminated(tmp_path)
    subject = texts[50][:32]
    write_jsonl(tmp_path / "sums.jsonl", [{"turns": [text], "subject": subject} for text in (texts[40], "2 + 2")])
    plain = Prepared(tmp_path, TEXT, data={"validation": 0.02})
    clean = Prepared(tmp_path, TEXT, data={"validation": 0.02, "decontaminate": ["quiz.jsonl"]})
    assert set(plain.texts()) - set(clean.texts()) == {texts[10], texts[20]}
    assert (clean.source.dropped, clean.texts("validation")) == ({"overlap with quiz": 2}, plain.texts("validation"))
    assert clean.source.read == 200
    examples = clean.source.examples["overlap with quiz"]
    assert [(each.line, each.text[:5]) for each in examples] == [(11, LONG[20:25].upper()), (21, "what ")]
    assert "1 question(s) are too short" in report.as_markdown(clean.dataset).replace("\\", "")
    assert "clean" not in {stage for stage, _ in clean.work()}

    both = Prepared(tmp_path, TEXT, data={"validation": 0, "decontaminate": ["quiz.jsonl", "sums.jsonl"]})
    assert list(both.source.dropped) == ["overlap with quiz", "overlap with sums"]
    assert [text in both.texts() for text in (texts[40], texts[50])] == [False, True]


INSTRUCTION = "You will now see a question about the village. Think it over, and then give the letter of one answer."
ASKED = [f"{word} is the mill number {n}?" for n, word in enumerate(["Where", "Whose", "How old"] * 4)]


def dropped_by(folder, quiz, texts):
    write_jsonl(folder / "quiz.jsonl", quiz)
    write_jsonl(folder / "s.jsonl", [*texts, *prose(5)])
    kept = Prepared(folder, TEXT, data={"validation": 0, "decontaminate": "quiz.jsonl"}).texts()
    return [text for text in texts if text not in kept]


def asking(questions):
    return [{"question": question, "choices": ["this one", "that one"], "answer": 0} for question in questions]


@pytest.mark.parametrize("form", [f"{INSTRUCTION} {{}}", f"{{}} {INSTRUCTION}", f"{INSTRUCTION} {{}} {INSTRUCTION}"])
@pytest.mark.parametrize("count", [3, 12])
def test_an_instruction_that_the_questions_share_drops_nothing(tmp_path, form, count):
    quiz = asking(map(form.format, [*ASKED[:count], LONG]))
    unrelated = [INSTRUCTION, form.format("Where is the station?"), form.format("Which of these is a bird?")]
    leaks = [form.format(ASKED[1]), f"{form.format(ASKED[2])} This one.", f"Ask yourself: {LONG}"]
    assert dropped_by(tmp_path, quiz, unrelated + leaks) == leaks


def test_a_question_or_a_column_that_all_rows_have_drops_nothing(tmp_path):
    sentences = [text[:70] for text in prose(12, seed=3)]
    stem = "Which sentence is the right one?"
    quiz = [{"question": stem, "choices": [sentence, "None."], "answer": 0} for sentence in sentences]
    assert dropped_by(tmp_path, quiz, [stem, sentences[0]]) == [sentences[0]]
    shapeless = [{"task": INSTRUCTION, "input": f"{LONG[:30]} {question}"} for question in ASKED]
    assert dropped_by(tmp_path, shapeless, [INSTRUCTION, shapeless[0]["input"]]) == [shapeless[0]["input"]]


def test_copies_of_a_question_and_a_text_that_many_ask_about_are_still_found(tmp_path):
    dice = random.Random(0)
    story = " ".join("".join(dice.choices("abcdefgh", k=5)) for _ in range(120))
    about_story = [f"{INSTRUCTION} {story} {question}" for question in ASKED]
    quiz = asking([*[LONG] * 20, *about_story, *(f"{INSTRUCTION} {question}" for question in ASKED)])
    assert dropped_by(tmp_path, quiz, [INSTRUCTION, story[200:400], LONG]) == [story[200:400], LONG]


def test_a_run_that_dropped_documents_for_an_instruction_restores_its_shards(tmp_path):
    write_jsonl(tmp_path / "quiz.jsonl", asking(f"{INSTRUCTION} {question}" for question in ASKED))
    write_jsonl(tmp_path / "s.jsonl", [INSTRUCTION, *prose(100)])
    data = {"validation": 0, "decontaminate": "quiz.jsonl"}
    with first_rules():
        run = new_run(tmp_path, TEXT, data=data)
    assert run.dataset().sources["s"].dropped == {"overlap with quiz": 1}
    assert Prepared(tmp_path, TEXT, data=data).source.dropped == {}
    assert_restores_from_its_files(run)


def test_only_the_chunk_of_a_long_document_goes(tmp_path):
    paragraphs = prose(400)
    paragraphs[200] += f" {LONG}"
    write_jsonl(tmp_path / "s.jsonl", ["\n\n".join(paragraphs)])
    write_jsonl(tmp_path / "quiz.jsonl", QUIZ)
    made = Prepared(tmp_path, TEXT, data={"validation": 0, "decontaminate": "quiz.jsonl"})
    assert (made.source.dropped, made.source.dropped_chunks) == ({}, {"overlap with quiz": 1})
    assert "geologist" not in "".join(made.texts())
    assert "| 1 chunk(s) | s.jsonl:1 | Which of these" in report.as_markdown(made.dataset)


def test_a_conversation_is_searched_across_its_line_breaks(tmp_path):
    write_jsonl(tmp_path / "s.jsonl", [*dialogues(30), {"instruction": textwrap.fill(LONG, 20), "output": "A tool."}])
    write_jsonl(tmp_path / "quiz.jsonl", QUIZ)
    made = Prepared(tmp_path, TEXT, task="sft", data={"validation": 0, "decontaminate": "quiz.jsonl"})
    assert made.source.dropped["overlap with quiz"] == 1


def test_a_benchmark_that_is_only_scored_drops_nothing_and_reports_what_is_trained_on(tmp_path):
    texts = contaminated(tmp_path)
    write_jsonl(tmp_path / "yardstick.jsonl", texts[20:21])
    sources = [*TEXT, {"name": "yardstick", "files": "yardstick.jsonl", "split": "validation"}]
    plain = Prepared(tmp_path, sources, data={"validation": 0})
    scored = Prepared(tmp_path, sources, data={"validation": 0}, eval={"benchmarks": "quiz.jsonl"})
    assert scored.dataset.sources == plain.dataset.sources
    overlap = scored.dataset.benchmarks["quiz"].overlap
    assert (overlap.questions, overlap.documents) == (1, 1)
    assert [(each.file, each.line, each.question_line) for each in overlap.examples] == [("s.jsonl", 11, 1)]
    assert "quiz: 1 of its 3 questions share a passage" in report.sentences(scored.dataset)[-1]
    again = Prepared(tmp_path, sources, data={"validation": 0}, eval={"benchmarks": "quiz.jsonl"}, dry=True)
    assert (again.work(), again.dataset) == ({}, scored.dataset)


def test_gc_keeps_a_runs_benchmarks_and_its_shards_come_back_without_their_files(tmp_path):
    contaminated(tmp_path)
    write_jsonl(tmp_path / "other.jsonl", QUIZ[:2])
    sections = {"data": {"decontaminate": "quiz"}, "eval": {"benchmarks": ["quiz.jsonl", "other.jsonl"]}}
    run = new_run(tmp_path, TEXT, **sections)
    assert {name: own.decontaminated for name, own in run.benchmarks().items()} == {"quiz": True, "other": False}
    workspace = Workspace(run.store)
    gc.collect(workspace, delete=True)
    assert not Prepared(tmp_path, TEXT, dry=True, **sections).work()
    (tmp_path / "quiz.jsonl").unlink()
    for stage in ("pack", "dedup", "overlap"):
        shutil.rmtree(workspace.root / "cache" / stage)
    restore_shards(run, workspace)
    assert data_is_intact(run.dataset(), workspace)


@pytest.mark.parametrize("dedup", ["none", "exact", "near"])
@pytest.mark.parametrize(("task", "make"), [("lm", prose), ("sft", dialogues)])
def test_a_yardstick_is_the_whole_validation_text_and_its_copies_leave_training(tmp_path, task, make, dedup):
    rows = make(60)
    write_jsonl(tmp_path / "s.jsonl", [*rows, rows[0]])
    write_jsonl(tmp_path / "yardstick.jsonl", [*rows[:5], *make(3, seed=9)])
    sources = [*TEXT, {"name": "yardstick", "files": "yardstick.jsonl", "split": "validation"}]
    made = Prepared(tmp_path, sources, task=task, data={"validation": "auto", "dedup": dedup}, model={"context": 400})
    held_out = {row["hash"] for row in made.rows("validation", "yardstick")}
    assert (len(held_out), made.rows("validation", "s"), made.rows("train", "yardstick")) == (8, [], [])
    assert made.source.dropped["overlap with validation or test"] == 6
    assert not held_out & {row["hash"] for row in made.rows()}
