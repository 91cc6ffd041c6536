"""`lmkiln init`: the text of a first recipe. It is sized to the user's files, or bundled, or the demo's."""

import json
import os
import sysconfig
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from ..errors import InputError
from ..modeling.chat.rendering import ToolsLeftOut
from ..modeling.chat.template import BUILTIN
from ..modeling.optim import sizing
from ..recipes import syntax
from ..recipes.fields import JsonDict
from ..recipes.model import LoRAConfig
from ..recipes.schema import Recipe
from ..recipes.tasks import TASKS
from ..recipes.training import ComputeConfig
from ..storage import files
from ..storage.formats.interface import max_positions
from ..storage.workspace import Workspace
from .data.detect import Detected, detect, source_name
from .data.read.streams import is_remote
from .data.sample import Sample, SampleEncoder, take_sample
from .progress import format_duration
from .runs.init_model import find_init_model

_BUNDLED = resources.files("lmkiln.recipes") / "bundled"
_FIRST_RUN_MINUTES = {"cpu": 5, "cuda": 60}
_SAMPLE_SCALE = 50  # up to 50,000 rows of each source
_TRIED_EXAMPLES = 200
_CUT_SHARE = 0.005  # of the examples, which may be longer than the context
_MAX_CONTEXT = 8192  # for a new model
_MAX_BASE_CONTEXT = 32768
_MIN_EXAMPLES_TO_HOLD_OUT = 20
_FINE_TUNING_BATCH_SIZE = 8


class NewRecipe(BaseModel):
    """What `init` made: the recipe's path, its YAML, and a sentence for each thing that was found or left out."""

    recipe: Path
    text: str = Field(exclude=True)
    findings: list[str] = []


def bundled_names() -> list[str]:
    """Return the names of the recipes that come with lmkiln."""
    return sorted(entry.name.removesuffix(".yaml") for entry in _BUNDLED.iterdir())


def bundled(name: str) -> str:
    """Return the YAML of a recipe that comes with lmkiln."""
    if name not in bundled_names():
        raise InputError(f"there is no bundled recipe {name!r}; there are {', '.join(bundled_names())}")
    return (_BUNDLED / f"{name}.yaml").read_text(encoding="utf-8")


def base_section(path: str, *, lora: bool, quantize: bool) -> JsonDict:
    """Return the `model` section that fine-tunes a model. Four-bit weights can only be trained through adapters."""
    section: JsonDict = {"kind": "pretrained", "path": path}
    if lora or quantize:
        section["lora"] = LoRAConfig().model_dump(include={"rank", "alpha"})
    if quantize:
        section["quantize"] = "nf4"
    return section


def for_files(
    paths: Sequence[str],
    output: Path,
    workspace: Workspace,
    *,
    name: str | None = None,
    task: str | None = None,
    base: JsonDict | None = None,
    minutes: float | None = None,
    on: str | None = None,
    **settings: Any,
) -> NewRecipe:
    """Return a recipe for these files, to be saved as `output`.

    `base` is the `model` section of a model to fine-tune. Each source gets `settings`. With no `task`, the files decide
    it. A new model of plain text is sized for `minutes` on the machines that `on` names, or on this one.
    """
    folder = output.parent
    sources = detect(paths, workspace, task, **settings)
    task = sources[0].task
    findings = [f"{source.entry['name']}: {text}" for source in sources for text in (source.summary, *source.notes)]
    if base and base["kind"] not in TASKS[task].model_kinds:
        raise InputError(f"--base takes a causal model, which cannot train on {sources[0].summary}; see --task")
    if task == "dpo" and not base:
        raise InputError("--task dpo tunes a trained model: give --base")
    data: JsonDict = {"sources": [source.entry for source in sources]}
    sections: JsonDict = {"model": dict(base), "train": {"batch_size": _FINE_TUNING_BATCH_SIZE}} if base else {}
    recipe = Recipe.checked({"name": "init", "task": task, "data": data, **sections}, origin="init")
    base_dir = find_init_model(recipe, workspace, weights=False)
    limit = min(max_positions(base_dir) or _MAX_BASE_CONTEXT, _MAX_BASE_CONTEXT) if base_dir else _MAX_CONTEXT

    heading = []
    if task == "lm" and not base:
        text_bytes = sum(source.text_bytes for source in sources)
        sections, purpose = _pretraining_sections(text_bytes, minutes, on, findings)
        heading = [f"# Sized for about {text_bytes / 1e6:,.1f} MB of text, and for {purpose}."]
    elif on:
        raise InputError("--on sizes a new model of plain text; for any other recipe, see `lmkiln plan --on`")
    elif minutes:
        sections["train"] = {"minutes": minutes} | sections.get("train", {})

    if task != "lm":
        sample = take_sample(recipe, workspace, _SAMPLE_SCALE)
        findings += sample.warnings
        if base and _needs_builtin_template(recipe, workspace, sample):
            sections = {"tokenizer": {"chat_template": BUILTIN}} | sections
            recipe = recipe.with_values({"tokenizer.chat_template": BUILTIN})
            findings.append("the base's chat template cannot show the tool calls of most rows, so lmkiln's replaces it")
        sections.setdefault("model", {})["context"] = _fit_context(recipe, workspace, sample, limit, findings)
        if len(sample.examples) < _MIN_EXAMPLES_TO_HOLD_OUT:
            data |= {"validation": 0, "test": 0} if task == "translation" else {"validation": 0}
            findings.append("there are too few examples to hold any out")
    elif base:
        sections["model"]["context"] = min(recipe.model.context, limit)
    if base and Path(base["path"]).exists():
        sections["model"]["path"] = _relative_to(folder, base["path"])

    name = name or (source_name(paths[0]) if len(paths) == 1 else files.slug(folder.resolve().name))
    Recipe.checked({"name": name, "task": task, "data": data, **sections}, origin="init")
    lines = [*heading, f"name: {_yaml(name)}", f"task: {task}", "data:"]
    lines += [f"  {key}: {value}" for key, value in data.items() if key != "sources"]
    lines += ["  sources:", *(line for source in sources for line in _source_lines(source, folder))]
    return NewRecipe(recipe=output.resolve(), text="\n".join([*lines, syntax.dump(sections)]), findings=findings)


def _yaml(value: object) -> str:
    """Return a value as JSON, which YAML reads too, once the characters that YAML forbids or folds are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() or ord(char) > 0xFFFF else f"\\u{ord(char):04x}" for char in text)


def _source_lines(source: Detected, folder: Path) -> list[str]:
    """Return a source's YAML. It is written by hand, since it may carry a comment."""
    path_keys = ["files"] if "files" in source.entry else ["source", "target"]
    entry = source.entry | {key: _relative_to(folder, source.entry[key]) for key in path_keys}
    lines = [f"    {'-' if key == 'name' else ' '} {key}: {_yaml(value)}" for key, value in entry.items()]
    if source.language and "language" in TASKS[source.task].keys:
        lines.append(f"      # language: {source.language}  # drops documents in any other language")
    return lines


def _needs_builtin_template(recipe: Recipe, workspace: Workspace, sample: Sample) -> bool:
    """Whether the tokenizer's own chat template refuses most of the sample for its tool calls or results."""
    encoder = SampleEncoder(recipe, workspace, sample)
    tried = sample.spread(_TRIED_EXAMPLES)
    encoder.encode(tried, required=False)
    return sum(isinstance(dropped.__cause__, ToolsLeftOut) for dropped in encoder.drops) > len(tried) / 2


def _fit_context(recipe: Recipe, workspace: Workspace, sample: Sample, limit: int, findings: list[str]) -> int:
    """Return the least power of two that leaves nearly all of the sample whole, from 256 up to `limit`.

    Only the examples with the most characters are tokenized, and a few from all over, to try the chat template.
    """
    if not sample.examples:
        raise InputError(f"there is nothing to train on. {'; '.join(sample.warnings)}".strip())
    encoder = SampleEncoder(recipe.with_values({"model.context": 2**20}), workspace, sample)
    tried = sample.spread(_TRIED_EXAMPLES)
    encoder.encode(tried, required=True)
    findings += encoder.warnings(len(tried))
    may_be_cut = int(_CUT_SHARE * len(sample.examples))
    longest = sorted(sample.examples, key=lambda example: -len(example.stored))[: _TRIED_EXAMPLES + 4 * may_be_cut]
    rows = encoder.encode(longest, required=False)
    # The last token is only a target, so it needs no position.
    lengths = sorted((max(len(row[name]) for name in encoder.token_columns) - 1 for _, row in rows), reverse=True)
    needed = lengths[may_be_cut] if may_be_cut < len(lengths) else 1
    context = min(limit, max(256, 2 ** (needed - 1).bit_length()))
    cut = sum(length > context for length in lengths)
    how_many = f"{cut:,}" if cut else "none"
    if cut == len(longest) < len(sample.examples):  # those that were not tokenized may be too long as well
        how_many = f"at least {how_many}"
    remark = ", which is the most," if needed > context else ""
    findings.append(
        f"a context of {context:,} tokens{remark} cuts {how_many} of the {len(sample.examples):,} examples looked at"
    )
    return context


def _pretraining_sections(
    text_bytes: int, minutes: float | None, on: str | None, findings: list[str]
) -> tuple[JsonDict, str]:
    """Return a tokenizer, a model and a length that suit the text and the machines, and what they are sized for."""
    from ..modeling.distributed.estimate import usual_flops  # these import torch
    from ..modeling.distributed.machines import named_machines, these_machines

    machines = these_machines(ComputeConfig()) if on is None else named_machines(on, 1)
    time = minutes or _FIRST_RUN_MINUTES[machines.device]
    size, batch_size, steps, share = sizing.choose(60 * time * usual_flops(machines), text_bytes, machines.ranks)
    if minutes and share < 1:
        findings.append(
            f"this text lasts for about {format_duration(max(1, 60 * minutes * share))} on {machines}. "
            "More would only repeat it, so the recipe has train.steps, and not train.minutes"
        )
    length = {"minutes": minutes} if minutes and share == 1 else {"steps": steps}
    interval = min(max(10, round(steps // 5, -1)), 1000)
    sections: JsonDict = {
        "tokenizer": {"kind": "bpe", "vocab_size": size.vocab_size},
        "model": {"kind": "gpt", "width": size.width, "layers": size.layers, "context": size.context},
        "train": {**length, "batch_size": batch_size},
        "eval": {"every": interval, "max_tokens": 50 * batch_size * size.context},
        "checkpoint": {"every": interval, "keep": 3},
    }
    if machines.nodes > 1:
        sections["compute"] = {"nodes": machines.nodes}
    purpose = f"{time:g} minute(s) on {machines}"
    return sections, f"under {purpose}" if share < 1 else purpose


def _relative_to(folder: Path, path: str) -> str:
    """Return a path from the command line as a recipe in `folder` must write it."""
    return path if is_remote(path) or Path(path).is_absolute() else os.path.relpath(path, folder)


def write_demo(folder: Path) -> Path:
    """Write the demo's corpus, from this Python's standard library, and its recipe. Return the recipe's path."""
    from pydoc_data.topics import topics

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    corpus = {"topics": list(topics.values()), "source": [path.read_text(encoding="utf-8") for path in modules]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, documents in corpus.items():
        files.write_text(folder / f"{name}.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in documents))
    recipe_file = folder / "recipe.yaml"
    if not recipe_file.exists():  # the user may have edited it
        files.write_text(recipe_file, bundled("demo"))
    return recipe_file
