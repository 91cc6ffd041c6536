"""A recipe's YAML, and after a line `--set` one override on each line. A valid recipe must survive being stored."""

import json
import tempfile
from pathlib import Path

from lmkiln.recipes import syntax
from lmkiln.recipes.schema import Recipe

_FOLDER = tempfile.TemporaryDirectory()
_SMALL = b"name: a\ndata: {sources: [{name: s, files: a.jsonl}]}\n"
SEEDS = [
    *(path.read_bytes() for path in (Path(syntax.__file__).parent / "bundled").glob("*.yaml")),
    _SMALL + b"--set\ntrain.steps=2k\ndata.sources.s.where=[a > 1]\nmodel={width: 64, layers: !!int 2}",
    _SMALL + b"--set\ndata.sources.t.files=http://h/a.csv?x=1&y=${Y}\ndata.sources[0].encoding=utf-16\nseed=1e9",
    _SMALL + b"--set\neval.benchmarks=[piqa, b=b.jsonl]\ndata.decontaminate=b\ntokenizer.add_tokens=['<|a|>']",
    _SMALL + b"then: [{name: b, task: sft, data: {sources: [{name: c, hub: a/b}]}}]\n--set\nthen.b.model.dropout=0.1",
    b'name: "a\\u00e9"\ndata:\n  sources:\n  - &s {name: s, files: [a], language: &l [en]}\n  - {<<: *s, name: t}\n',
    _SMALL + b"--set\nmodel.kind=pretrained\nmodel.path=a\nmodel.lora={rank: 4}\ntrain.optimizer.lr=3e-4",
]
_SCHEMA = Recipe.model_json_schema()
_KEYS = {key for section in (_SCHEMA, *_SCHEMA["$defs"].values()) for key in section.get("properties", ())}
WORDS = [
    *sorted(_KEYS),
    "&a ",
    "*a",
    "<<: ",
    "!!set ",
    "!!float ",
    "!!int ",
    "\\ud800",
    "\\0",
    "1e99",
    "9" * 60,
    "null",
]


def run(data):
    text, _, assignments = data.partition(b"\n--set\n")
    overrides = assignments.decode(errors="surrogateescape").splitlines()
    path = Path(_FOLDER.name, "recipe.yaml")
    path.write_bytes(text)
    for stage in Recipe.load(path, overrides).fit_to_store().stages():
        json.dumps([stage.experiment(), stage.tokenizer_in_use.markers, stage.row_length, len(stage.input_sources)])
        path.write_bytes(syntax.dump(stage.model_dump(mode="json")).encode())
    for assignment in overrides:
        syntax.split_values(assignment.partition("=")[2], "a sweep's values")
