"""The model card of an export: an example, its check, its scores, its data, and what its recipe set.

It may be uploaded, so it holds no path of this machine, and of the training text only a system prompt that all had.
"""

import json
import platform
import re
import shlex
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ...recipes.syntax import flatten
from ...storage import files
from ...storage.formats.dataset import Dataset
from ...storage.formats.export import BASE_FOLDER, CARD, NATIVE, BaseModelRef, Fidelity, WeightsRef
from ...storage.run.folder import Run
from ...version import __version__
from ..data.benchmarks import report as benchmark_report
from ..data.report import escape_markdown, markdown_table, sentences
from .usage import Usage

if TYPE_CHECKING:
    from ...modeling.inference import TrainedModel
    from ...modeling.models.base import ParameterCounts

GGUF_TAGS = "tags: [lmkiln, gguf]"
AFTER_THE_DATA = re.compile(r"\n## (?:Settings|Recipe)\n")  # a card of format 1 has the second
_PACKAGES = ("torch", "transformers", "tokenizers", "peft", "sacrebleu")
_PATH_KEY = re.compile(r".*\.(files|source|target|like|init_from)|(model|tokenizer)\.path")
_ALWAYS_SHOWN = ("train.steps", "train.optimizer.kind", "train.optimizer.lr")
_MAX_VALUE_CHARS = 80


def scores_of(run: Run, weights: WeightsRef, final: bool) -> dict[str, float]:
    """Return the run's metrics that were measured on these very weights. Of repeated ones, the first counts."""
    scores: dict[str, float] = {}
    for entry, _ in run.metrics.read():
        prefixes = ["final/", "test/"] if final else []
        if entry["step"] == weights.step and not weights.averaged:
            prefixes += ["val/", "bench/"]
        scores = {name: value for name, value in entry.items() if name.startswith(tuple(prefixes))} | scores
    in_full = {
        name.removeprefix("final/"): scores.pop(name) for name in list(scores) if name.startswith("final/bench/")
    }
    return scores | in_full


def for_transformers(model: "TrainedModel", usage: Usage, counts: "ParameterCounts", *, final: bool) -> str:
    """Return the card of a folder for transformers. `final` marks a run's final model, which has the test scores."""
    metadata = usage.metadata
    fields = {"tags": "[lmkiln]"}
    if metadata.architecture != NATIVE:
        fields["library_name"] = "peft" if metadata.has_adapters else "transformers"
        fields["pipeline_tag"] = "translation" if metadata.task == "translation" else "text-generation"
    base = metadata.base
    if base and base.commit:  # the Hub refuses a card whose base is a local path
        fields["base_model"] = json.dumps(base.name)
    if metadata.has_adapters:
        frozen = counts.total - counts.trainable
        summary = f"LoRA adapters of {counts.trainable:,} parameters, over a base of {frozen:,},"
    else:
        summary = f"A model of {counts.total:,} parameters"
    summary += f" for the task `{metadata.task}`. It reads up to {usage.interface.context:,} tokens"
    if metadata.run.uid and usage.interface.context != metadata.model["context"]:
        summary += f", and was tuned on up to {metadata.model['context']:,}"
    summary += f". It started from {escape_markdown(base.public_name)}." if base else "."
    if base and metadata.has_adapters and not base.commit:
        summary += _where_the_base_is(usage, base)
    front_matter = "\n".join(["---", *(f"{key}: {value}" for key, value in fields.items()), "---"])
    assert metadata.fidelity is not None
    sections = [front_matter, f"# {escape_markdown(metadata.run.name)}", summary]
    sections += ["## Usage", f"```python\n{usage.example()}\n```"]
    sections += ["## Check", _check("It was loaded as above", metadata.fidelity)]
    return "\n\n".join([*sections, _record(model, final)])


def _where_the_base_is(usage: Usage, base: BaseModelRef) -> str:
    """Return some sentences on adapters' base that is not on the Hub."""
    if usage.has_base:
        return f" That base is in `{BASE_FOLDER}/`."
    needed = " That base is not on the Hub, and the adapters need it."
    if base.run:
        return f"{needed} `lmkiln export` writes a copy of them that has it."
    return f"{needed} `lmkiln export --merge` writes a whole model."


def for_gguf(card: str, file_name: str, usage: Usage, fidelity: Fidelity, llama_cpp: str) -> str:
    """Return an export's card with the example and the check of a GGUF file. `llama_cpp` says what that made of it."""
    card = card.replace("tags: [lmkiln]", GGUF_TAGS, 1).replace("library_name: transformers", "library_name: gguf", 1)
    start, _, rest = card.partition("\n## Usage\n")
    command = ["llama-completion", "-m", file_name, "-p", "Some text", "-no-cnv"]
    if usage.turns:
        system = usage.metadata.system_prompt
        command = ["llama-cli", "-m", file_name, *(["--system-prompt", system] if system else [])]
    example = "\n".join(f"    {line}" for line in shlex.join(command).splitlines())
    check = f"{_check('Its weights were loaded into transformers as they are stored', fidelity)} {llama_cpp}"
    return f"{start}\n## Usage\n\n{example}\n\n## Check\n\n{check}\n{_from_the_scores_on(rest)}"


def _check(loaded: str, fidelity: Fidelity) -> str:
    """Return the result of the export's check, in sentences."""
    text = "held-out tokens" if fidelity.is_held_out else "tokens of a built-in text"
    result = (
        f"{loaded}, in {fidelity.dtype}, and compared with the trained model on {fidelity.tokens:,} {text}. "
        f"A token's log-probability differs by {fidelity.deviation:.2g} nats on average"
    )
    if fidelity.kept is None:
        return f"{result}."
    if fidelity.is_estimate:
        result += (
            f". Training moved those of other text by {fidelity.learnt:.2g}, so it keeps roughly {fidelity.kept:.0%}"
        )
    else:
        result += f", where training moved it by {fidelity.learnt:.2g}. So **it keeps {fidelity.kept:.1%}**"
    result += " of what was learnt."
    return result + "".join(f" In {dtype} it would keep {kept:.0%}." for dtype, kept in fidelity.too_narrow.items())


def _from_the_scores_on(card: str) -> str:
    _, heading, rest = card.partition("\n## Scores\n")
    return heading + rest


def _record(model: "TrainedModel", final: bool) -> str:
    """Return the scores, data, settings and versions: from the model's run, or else from the card that it came with."""
    if model.run is None:
        earlier = (files.read_bytes(model.tokenizer_dir / CARD) or b"").decode(errors="replace")
        return _from_the_scores_on(earlier).partition("\n## Recipe\n")[0].lstrip()
    run = model.run
    benchmarks = run.benchmarks()
    dataset = run.dataset().model_copy(update={"benchmarks": benchmarks})
    versions = [["Python", platform.python_version()], ["lmkiln", __version__]]
    versions += [[name, version(name)] for name in _PACKAGES]
    sections = ["## Scores", *_scores(run, model.metadata.run, final)]
    sections += ["## Data", *map(escape_markdown, sentences(_without_quotations(dataset)))]
    sections += ["## Settings", markdown_table(("key", "value"), _settings(run))]
    sections += ["## Versions", markdown_table(("package", "version"), versions)]
    return "\n\n".join(sections) + "\n"


def _scores(run: Run, weights: WeightsRef, final: bool) -> list[str]:
    origin = f"The weights are those of {weights.describe()} of {run.total_steps:,}."
    if parent := run.manifest.parent:
        origin += f" The run is a fork of {escape_markdown(parent.name)} at step {parent.step:,}."
    if earlier := run.manifest.continues or run.manifest.after:
        origin += f" It starts from the run {escape_markdown(earlier.name)}."
    metrics = scores_of(run, weights, final)
    scores = [[name, f"{value:.4f}"] for name, value in sorted(metrics.items()) if not name.startswith("bench/")]
    question_counts = {name: packed.questions for name, packed in run.benchmarks().items()}
    paragraphs = [origin]
    if scores:
        paragraphs.append(markdown_table(("metric", "value"), scores))
    if rows := benchmark_report.table_rows(metrics, question_counts):
        paragraphs += [markdown_table(benchmark_report.HEADINGS, rows), benchmark_report.LEGEND]
    return paragraphs if metrics else [*paragraphs, "These weights were not evaluated."]


def _without_quotations(dataset: Dataset) -> Dataset:
    """Return a copy without the warnings and examples, which name files and quote their text."""
    dataset = dataset.model_copy(deep=True)
    for source in dataset.sources.values():
        source.warnings = []
    for packed in dataset.benchmarks.values():
        if packed.overlap:
            packed.overlap.examples = []
    return dataset


def _settings(run: Run) -> list[list[str]]:
    """Return the keys that the recipe set, and the length and the optimizer that the run had."""
    resolved = flatten(run.recipe().model_dump(mode="json"))
    rows = []
    for key, value in resolved.items():
        if key in run.manifest.written or key in _ALWAYS_SHOWN:
            if key == "model.path" and run.manifest.base:
                value = run.manifest.base.public_name
            elif _PATH_KEY.fullmatch(key) and value:
                value = ", ".join(map(_last_name, value if isinstance(value, list) else [value]))
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            rows.append([key, text if len(text) <= _MAX_VALUE_CHARS else f"{text[:_MAX_VALUE_CHARS]}…"])
    return rows


def _last_name(path: str) -> str:
    """Return the last part of a path, or of a URL without its query."""
    return PurePosixPath(urlsplit(path).path if "://" in path else path).name
