"""The benchmarks that `eval` and `compare` name: finding their questions, and having a model answer them."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from ...errors import InputError
from ...modeling.inference import TrainedModel
from ...modeling.objectives.benchmark import Answers, Benchmark
from ...recipes.benchmarks import BenchmarkConfig, expand_short_form
from ...recipes.fields import explain
from ...storage import files
from ...storage.formats import benchmark
from ...storage.formats.benchmark import PackedBenchmark, Question
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data.benchmarks.report import overlap_sentence
from ..data.benchmarks.stage import load_questions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkOptions:
    """The options `--benchmark`, `--shots`, `--seed` and `--limit`."""

    benchmark: Sequence[str] = ()
    shots: int | None = None
    seed: int | None = None
    limit: int | None = None


def _stored_questions(packed: PackedBenchmark, workspace: Workspace) -> list[Question]:
    """Return a run's questions; none if the cache has lost them."""
    if workspace.find_corruption(packed.folder):
        return []
    return benchmark.read_questions(workspace.store.fetch(f"{packed.folder}/{benchmark.FILE}"))


def find_benchmarks(options: BenchmarkOptions, runs: Sequence[Run], workspace: Workspace) -> list[Benchmark]:
    """Read each `NAME`, `NAME=FILE` or `FILE`. A bare name is first looked for among the runs' own benchmarks."""
    given = {key: value for key in ("shots", "seed") if (value := getattr(options, key)) is not None}
    if not options.benchmark and (given or options.limit):
        raise InputError("--shots, --seed and --limit go with --benchmark")
    run_benchmarks = {name: (run, packed) for run in reversed(runs) for name, packed in run.benchmarks().items()}
    benchmarks: dict[str, Benchmark] = {}
    for text in options.benchmark:
        run, packed = run_benchmarks.get(text, (None, None))
        try:
            config = BenchmarkConfig.model_validate((packed.config if packed else expand_short_form(text)) | given)
        except ValidationError as error:
            hint = f". The run's own are {', '.join(run_benchmarks)}" if run_benchmarks else ""
            raise InputError(f"--benchmark: {explain(error)}{hint}") from None
        if config.name in benchmarks:
            raise InputError(f"--benchmark: two are called {config.name!r}; give each as NAME=FILE")
        questions = _stored_questions(packed, workspace) if packed else []
        if config.shots >= len(questions):
            questions = load_questions(config, run.located_recipe().folder if run else Path.cwd(), workspace)
        benchmarks[config.name] = Benchmark(config.name, questions, config.shots, config.seed)
    return list(benchmarks.values())


def answer_all(model: TrainedModel, benchmarks: Sequence[Benchmark], limit: int | None) -> dict[str, Answers]:
    """Return the model's answers, by the benchmark's name."""
    name = model.metadata.run.name
    if benchmarks and model.metadata.task == "translation":
        raise InputError(f"--benchmark: {name} translates, and gives no plain text a likelihood")
    answers = {}
    for question_set in benchmarks:
        log.info("%s: %s, %s questions", name, question_set.name, f"{len(question_set.sample(limit)):,}")
        answers[question_set.name] = model.answer(question_set, limit)
    return answers


def overlap_warnings(answers: Mapping[str, Answers], run: Run) -> Iterator[str]:
    """Yield a sentence for each of the run's benchmarks that is in its training text, and was asked under any name."""
    asked = {tuple(question.options) for answered in answers.values() for question in answered.questions}
    for name, packed in run.benchmarks().items():
        if answers and packed.overlap and packed.overlap.questions:
            questions = {tuple(question.options) for question in _stored_questions(packed, Workspace(run.store))}
            if questions & asked or (not questions and name in answers):
                yield overlap_sentence(name, packed)


def write_answers(path: Path, answers: Mapping[str, Answers]) -> None:
    """Write a line of JSON for each question."""
    lines = []
    for name, answered in answers.items():
        for index, question in enumerate(answered.questions):
            row = {
                "benchmark": name,
                "line": question.line,
                "answer": question.answer,
                "log_likelihoods": answered.log_likelihoods[index].tolist(),
                "right": bool(answered.is_right[index]),
                "right_norm": bool(answered.is_right_norm[index]),
                "cut": bool(answered.is_cut[index]),
            }
            lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, "".join(lines))
