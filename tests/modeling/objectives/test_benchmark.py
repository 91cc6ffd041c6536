"""Benchmarks' scores, against one plain forward pass for each choice."""

import math
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from lmkiln.errors import InputError
from lmkiln.modeling.data.prefix_tree import Request, collate, grow_trees
from lmkiln.modeling.inference import TrainedModel
from lmkiln.modeling.nn import loss
from lmkiln.modeling.objectives.benchmark import Benchmark
from lmkiln.storage.formats.benchmark import Question
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.workers import Workers
from lmkiln.tasks.evaluate.benchmarks import BenchmarkOptions, find_benchmarks
from lmkiln.tasks.runs.restore import lacks_benchmarks, update_benchmarks
from support import change, journal, new_run, quiz, write_jsonl
from support.families import FAMILIES, noisy, write_base
from support.training import on_ranks, same_weights, train, weights


def run_with_quiz(folder, count=40, **sections):
    write_jsonl(folder / "quiz.jsonl", quiz(count))
    return new_run(folder, **sections | {"eval": {"benchmarks": ["quiz.jsonl"]} | sections.get("eval", {})})


def benchmark_of(run):
    return find_benchmarks(BenchmarkOptions(["quiz"]), [run], Workspace(run.store))[0]


def plain_score(model, context, continuation):
    """Return the log-likelihood, whether it is greedy, and whether it was cut."""
    before = model.encode(context.rstrip())
    after = model.encode(context + continuation)[len(before) :]
    whole = (before or [model.tokenizer.bos]) + after
    kept = whole[-model.config.context - 1 :]
    after = after[-model.config.context :]
    log_probs = model.logits(kept[:-1])[-len(after) :].log_softmax(-1)
    return float(log_probs[range(len(after)), after].sum()), log_probs.argmax(-1).tolist() == after, kept != whole


def assert_as_plain(model, benchmark):
    answers = model.answer(benchmark, None)
    for index, question in enumerate(benchmark.questions):
        scores, is_greedy, is_cut = zip(*(plain_score(model, *option) for option in question.options), strict=True)
        assert answers.log_likelihoods[index] == pytest.approx(scores, abs=2e-4)
        by_char = np.divide(scores, [len(continuation) - 1 for _, continuation in question.options])
        expected = [np.argmax(own) == question.answer for own in (scores, by_char)] if scores[1:] else [*is_greedy] * 2
        assert [answers.is_right[index], answers.is_right_norm[index], answers.is_cut[index]] == [
            *expected,
            any(is_cut),
        ]
    return answers


@pytest.mark.parametrize("family", ["dense", "capped", "cognet", "sft", "lora"])
def test_each_family_scores_as_with_a_pass_for_each_choice(tmp_path, family, monkeypatch):
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 1)  # several chunks in a batch
    sections = FAMILIES.get(family, {"model": {}})
    if family == "lora":
        write_base(tmp_path / "base")
    run = run_with_quiz(tmp_path, **sections)
    train(run)
    benchmark = benchmark_of(run)
    answers = assert_as_plain(TrainedModel.from_run(run), benchmark)
    assert answers.is_cut.any() == (run.recipe().model.context == 16)
    logged = {name: value for name, value in run.latest_metrics().items() if name.startswith("bench/")}
    assert logged == pytest.approx(answers.metrics("quiz"), abs=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "sliding window", "no plain head"])
def test_so_do_foreign_models(tmp_path, kind):
    import transformers

    folder = write_base(tmp_path / "base", gpt2=True, n_positions=48)
    sizes = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 64, "max_position_embeddings": 48, "initializer_range": 0.3}
    configs = {
        "sliding window": transformers.MistralConfig(sliding_window=4, num_key_value_heads=2, **sizes),
        "no plain head": transformers.PhiConfig(**sizes),
    }
    if kind in configs:
        transformers.AutoModelForCausalLM.from_config(configs[kind]).save_pretrained(folder)
    model = TrainedModel.from_transformers(folder)
    assert model.parallel.model.scores_trees == (kind == "gpt2")
    assert_as_plain(model, benchmark_of(run_with_quiz(tmp_path)))


def test_greedy_decoding_is_right_and_another_token_is_not(tmp_path):
    model = TrainedModel.from_transformers(write_base(tmp_path / "base"))
    ids = [5, 6, 7]
    for _ in range(3):
        ids.append(int(model.logits(ids)[-1].argmax()))
    _, is_greedy = model.scorer.likelihoods([[Request(ids, 3), Request([*ids[:-1], ids[-1] ^ 1], 3)]])
    assert is_greedy.tolist() == [True, False]


def test_what_choices_have_in_common_is_computed_once():
    requests = {0: Request([1, 2, 3, 4, 5], 3), 1: Request([1, 2, 3, 6, 7], 3), 2: Request([1, 2, 8], 1)}
    (tree,) = grow_trees(requests, 9)
    assert (tree.tokens, tree.depths, len(collate([tree])[1]["places"])) == ([1, 2, 3, 4, 6], [0, 1, 2, 3, 3], 4)
    assert [len(tree) for tree in grow_trees(requests, 4)] == [4, 4]


def test_the_metrics_are_the_usual_ones(tmp_path):
    model = TrainedModel.from_transformers(write_base(tmp_path / "base"))
    questions = [Question(1, [("a", " é"), ("a", " c")], answer, []) for answer in (0, 1, 1)]
    answers = model.answer(Benchmark("b", [*questions, Question(4, [("a", " zzz")], 0, [])]), None)
    metrics = answers.metrics("b")
    right = answers.is_right.astype(float)
    assert metrics["bench/b/stderr"] == pytest.approx(right.std(ddof=1) / 2)
    assert metrics["bench/b/chance"] == 3 / 8
    nats = -sum(own[question.answer] for own, question in zip(answers.log_likelihoods, answers.questions, strict=True))
    assert metrics["bench/b/bits_per_byte"] == pytest.approx(nats / math.log(2) / (3 + 2 + 2 + 4))


def test_shots_are_other_questions_with_their_answers_and_follow_the_seed(tmp_path):
    model = TrainedModel.from_transformers(write_base(tmp_path / "base"))
    questions = [Question(n, [(f"Q{n}:", " no"), (f"Q{n}:", f" A{n}")], 1, []) for n in range(6)]
    benchmark = Benchmark("b", questions, shots=3)

    def prompts(benchmark):
        return [model.decode(group[0].tokens) for group in benchmark.encode(range(6), model.objective)]

    for number, prompt in enumerate(prompts(benchmark)):
        *shots, asked = prompt.split("\n\n")
        assert (asked, len(set(shots))) == (f"Q{number}: no", 3)
        assert set(shots) <= {f"Q{n}: A{n}" for n in range(6) if n != number}
    assert prompts(benchmark) == prompts(replace(benchmark)) != prompts(replace(benchmark, seed=1))


def shots_of(benchmark):
    """For each question, the numbers in its shots' answers."""
    contexts = (benchmark._prompted(index)[0][0] for index in range(len(benchmark.questions)))
    return ["".join(re.findall(r"A(\d)", context)) for context in contexts]


def numbered(number, wrong=" no"):
    return Question(number, [(f"Q{number}:", wrong), (f"Q{number}:", f" A{number}")], 1, [])


def test_the_shots_of_a_benchmark_without_copies_never_change():
    benchmark = Benchmark("b", list(map(numbered, range(6))), shots=3)
    assert shots_of(benchmark) == ["234", "352", "530", "145", "350", "234"]


@pytest.mark.parametrize("seed", range(5))
def test_no_shot_is_a_copy_of_its_question_or_of_another_shot(seed):
    shuffled = Question(9, numbered(0).options[::-1], 0, [])
    questions = [numbered(0), numbered(0), shuffled, numbered(0, wrong=" never"), numbered(1), numbered(2)]
    shots = shots_of(Benchmark("b", questions, shots=2, seed=seed))
    assert ["".join(sorted(own)) for own in shots] == ["12", "12", "12", "12", "02", "01"]
    with pytest.raises(InputError, match=r"b has 3 distinct question\(s\), too few for 3 shots"):
        Benchmark("b", questions, shots=3)


def test_too_few_distinct_questions_refuse_a_new_run_and_leave_a_stored_one_fewer_shots(tmp_path):
    write_jsonl(tmp_path / "quiz.jsonl", quiz(2) * 3)
    entry = {"name": "quiz", "files": "quiz.jsonl"}
    with pytest.raises(InputError, match=r"quiz has 2 distinct question\(s\), too few for 2 shots"):
        new_run(tmp_path, eval={"benchmarks": [entry | {"shots": 2}]})
    run = new_run(tmp_path, eval={"benchmarks": [entry]}, train={"steps": 1})
    packed = run.benchmarks()
    packed["quiz"].config["shots"] = 2
    run.write_benchmarks(packed)
    train(run)
    assert journal(run, "bench/quiz/shots") == {1: 1}


def test_training_scores_a_fixed_part_then_all_and_changes_no_weight(tmp_path):
    sections = noisy(FAMILIES["capped"]) | {"eval": {"every": 5}}
    plain = new_run(tmp_path / "plain", **sections)
    run = run_with_quiz(tmp_path / "scored", **sections)
    train(plain)
    train(run, stop_at=20)  # which cuts the last evaluation short
    train(run)
    assert same_weights(weights(run), weights(plain))
    assert journal(run, "bench/quiz/questions") == {5: 16, 10: 16, 15: 16, 20: 40}
    part = TrainedModel.from_run(run, "15").answer(benchmark_of(run), 16).metrics("quiz")
    assert journal(run, "bench/quiz/bits_per_byte")[15] == pytest.approx(part["bench/quiz/bits_per_byte"])


def test_benchmarks_can_change_between_attempts(tmp_path):
    run = run_with_quiz(tmp_path)
    workspace = Workspace(run.store)
    train(run, stop_at=3)
    assert not lacks_benchmarks(run, run.located_recipe(), workspace)
    (tmp_path / "quiz.jsonl").unlink()
    write_jsonl(tmp_path / "late.jsonl", quiz(7))
    change(run, "eval.benchmarks.late.files=late.jsonl", "eval.benchmark_questions=5")
    assert lacks_benchmarks(run, run.located_recipe(), workspace)
    update_benchmarks(run, run.located_recipe(), workspace, Workers())
    assert run.benchmarks()["late"].overlap is not None
    train(run)
    assert [journal(run, f"bench/{name}/questions") for name in ("quiz", "late")] == [{10: 5, 20: 40}, {10: 5, 20: 7}]


def test_a_lost_cache_comes_back_with_what_was_known_of_the_overlap(tmp_path):
    run = run_with_quiz(tmp_path)
    before = run.benchmarks()
    shutil.rmtree(tmp_path / "workspace/cache")
    change(run, "eval.benchmarks.again.files=quiz.jsonl", "eval.benchmarks.again.encoding=ascii")
    update_benchmarks(run, run.located_recipe(), Workspace(run.store), Workers())
    assert run.benchmarks()["quiz"] == before["quiz"]
    assert run.benchmarks()["again"].overlap.questions == before["quiz"].overlap.questions > 0


def test_the_last_step_is_saved_before_all_questions_are_scored(tmp_path, monkeypatch):
    run = run_with_quiz(tmp_path, eval={"every": 99})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Benchmark, "answer", lambda *_: 1 / 0)
        train(run)
    assert train(run).heartbeat.record.resumed_from == 20
    assert (journal(run, "bench/quiz/questions"), run.checkpoints.best()) == ({20: 40}, 20)


@pytest.mark.slow
def test_three_ranks_give_the_scores_of_one(tmp_path):
    sections = FAMILIES["capped"] | {"train": FAMILIES["capped"]["train"] | {"steps": 2}}
    runs = {strategy: run_with_quiz(tmp_path / strategy, 130, **sections) for strategy in ("ddp", "fsdp")}
    on_ranks(3, [(run, [f"compute.strategy={strategy}"], {}) for strategy, run in runs.items()], tmp_path)
    for run in runs.values():
        alone = TrainedModel.from_run(run).answer(benchmark_of(run), None).metrics("quiz")
        assert {name: run.latest_metrics()[name] for name in alone} == alone
