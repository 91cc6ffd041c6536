"""The model card of an export: its scores, its data, its recipe and the versions that made it."""

import json
import platform
import shlex
from importlib.metadata import version
from pathlib import Path

from ...storage.formats.export import NATIVE, ExportManifest, WeightsRef
from ...storage.run.folder import Run
from ...version import __version__
from ..data.benchmarks import report as benchmark_report
from ..data.report import escape_markdown, markdown_table, sentences

NAME = "README.md"
GGUF_TAGS = "tags: [lmkiln, gguf]"
_SCORES = "\n## Scores\n"
_PACKAGES = ("torch", "transformers", "tokenizers", "peft", "sacrebleu")
_EXAMPLE = """{imports}

folder = "path/to/this/folder"
tokenizer = AutoTokenizer.from_pretrained(folder)
model = {model_class}.from_pretrained(folder)
{inputs}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0], skip_special_tokens=True))"""
_CHAT_INPUTS = """turns = [{"role": "user", "content": "Some text"}]
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")"""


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


def _usage(metadata: ExportManifest) -> str:
    """Return a Python example that uses the export."""
    if metadata.architecture == NATIVE:
        return 'import lmkiln\n\nmodel = lmkiln.load("path/to/this/folder")\nprint(model.generate("Some text"))'
    if metadata.has_adapters:
        model_class = "AutoPeftModelForCausalLM"
        imports = f"from peft import {model_class}\nfrom transformers import AutoTokenizer"
    else:
        model_class = "AutoModelForSeq2SeqLM" if metadata.task == "translation" else "AutoModelForCausalLM"
        imports = f"from transformers import {model_class}, AutoTokenizer"
    inputs = _CHAT_INPUTS if metadata.task in ("sft", "dpo") else 'inputs = tokenizer("Some text", return_tensors="pt")'
    return _EXAMPLE.format(imports=imports, model_class=model_class, inputs=inputs)


def heading(metadata: ExportManifest, parameter_count: int, trained_count: int) -> str:
    """Return the part of the card that depends on the export's form: the Hub's metadata, a summary and an example."""
    fields = {"tags": "[lmkiln]"}
    if metadata.architecture != NATIVE:
        fields["library_name"] = "peft" if metadata.has_adapters else "transformers"
        fields["pipeline_tag"] = "translation" if metadata.task == "translation" else "text-generation"
    base = metadata.base
    if base and base.commit:  # the Hub refuses a card whose base is a local path
        fields["base_model"] = json.dumps(base.name)
    if metadata.has_adapters:
        summary = f"LoRA adapters of {trained_count:,} parameters, over a base of {parameter_count - trained_count:,},"
    else:
        summary = f"A model of {parameter_count:,} parameters"
    summary += f" for the task `{metadata.task}`."
    if base:
        summary += f" It started from {escape_markdown(base.name)}."
    front_matter = "\n".join(["---", *(f"{key}: {value}" for key, value in fields.items()), "---"])
    example = f"```python\n{_usage(metadata)}\n```"
    return "\n\n".join([front_matter, f"# {escape_markdown(metadata.run.name)}", summary, "## Usage", example, ""])


def for_gguf(card: str, file_name: str, *, is_chat: bool) -> str:
    """Return an export's card with the Hub's metadata and the example of a GGUF file."""
    card = card.replace("tags: [lmkiln]", GGUF_TAGS, 1).replace("library_name: transformers", "library_name: gguf", 1)
    start, _, rest = card.partition("\n## Usage\n")
    command = ["llama-cli", "-m", file_name] if is_chat else ["llama-completion", "-m", file_name, "-p", "Some text"]
    return f"{start}\n## Usage\n\n    {shlex.join(command)}\n{rest[rest.index(_SCORES) :]}"


def record_in(folder: Path) -> str:
    """Return the part of an earlier export's card that `record` wrote."""
    card = (folder / NAME).read_text(encoding="utf-8")
    return card[card.index(_SCORES) + 1 :]


def record(run: Run, metadata: ExportManifest, *, final: bool) -> str:
    """Return the scores, data, recipe and versions. `final` marks the final model, which has the test scores."""
    weights = metadata.run
    origin = f"The weights are those of {weights.describe()} of {run.total_steps:,}."
    if parent := run.manifest.parent:
        origin += f" The run is a fork of {escape_markdown(parent.name)} at step {parent.step:,}."
    if earlier := run.manifest.continues or run.manifest.after:
        origin += f" It starts from the run {escape_markdown(earlier.name)}."
    metrics = scores_of(run, weights, final)
    scores = [[name, f"{value:.4f}"] for name, value in sorted(metrics.items()) if not name.startswith("bench/")]
    benchmarks = run.benchmarks()
    question_counts = {name: packed.questions for name, packed in benchmarks.items()}
    sections = ["## Scores", origin]
    if scores:
        sections.append(markdown_table(("metric", "value"), scores))
    if rows := benchmark_report.table_rows(metrics, question_counts):
        sections += [markdown_table(benchmark_report.HEADINGS, rows), benchmark_report.LEGEND]
    if not metrics:
        sections.append("These weights were not evaluated.")

    dataset = run.dataset().model_copy(update={"benchmarks": benchmarks})
    sections += ["## Data", *map(escape_markdown, sentences(dataset))]
    # The recipe is indented, since its text could close a fenced block.
    recipe_lines = run.recipe_file.read_text(encoding="utf-8").splitlines()
    sections += ["## Recipe", "\n".join(f"    {line}" for line in recipe_lines)]
    versions = [["Python", platform.python_version()], ["lmkiln", __version__]]
    versions += [[name, version(name)] for name in _PACKAGES]
    sections += ["## Versions", markdown_table(("package", "version"), versions)]
    return "\n\n".join(sections) + "\n"
