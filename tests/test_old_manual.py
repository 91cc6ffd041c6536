"""What the manual of the last release showed still exists: its commands, flags, recipe keys and JSON fields."""

import io
import json
import re
from pkgutil import resolve_name

import pytest

from lmkiln.cli.main import run_command
from lmkiln.cli.parser import build_parser
from support import ROOT
from support.frozen import FIRST, LAST, unpack_last

MANUAL = json.loads((LAST / "manual.json").read_text())

RECORDS = {
    "plan": "runs.plan:PlanReport",
    "status RUN": "runs.status:RunStatus",
    "run": "runs.status:RunResult",
    "refresh": "runs.status:RefreshResult",
    "batch": "runs.inspect_batch:BatchReport",
    "gc": "manage.gc:GcReport",
    "delete": "manage.gc:GcReport",
    "repair": "manage.repair:RepairReport",
    "eval": "evaluate.evaluate:EvalReport",
    "compare": "evaluate.compare:CompareReport",
    "sweep": "studies.sweep:SweepReport",
    "forecast": "studies.forecast:ForecastReport",
}
"""The commands that print a record of `lmkiln.tasks`. Its schema has the fields that no one output has, too."""

CALLS = {
    "prepare": ["prepare", "half.yaml"],
    "status": ["status"],
    "logs": ["logs", "half"],
    "generate": ["generate", "news", "The", "--max-new-tokens", "1"],
    "chat": ["chat", "helper", "--max-new-tokens", "1"],
    "translate": ["translate", str(FIRST / "exports/translation")],
    "fork": ["fork", "half", "another", "--step", "4"],
    "init": ["init", "prose.jsonl"],
    "export": ["export", "cognet", "out"],
}
"""The others, which are run."""


def in_schema(schema, path, definitions):
    if "$ref" in schema:
        return in_schema(definitions[schema["$ref"].rpartition("/")[2]], path, definitions)
    if "anyOf" in schema:
        return any(in_schema(choice, path, definitions) for choice in schema["anyOf"])
    if not path:
        return True
    if path[0] == "*":
        inner = schema.get("items") or schema.get("additionalProperties")
    else:
        inner = schema.get("properties", {}).get(path[0], schema.get("additionalProperties"))
    return isinstance(inner, dict) and in_schema(inner, path[1:], definitions)


def in_value(value, path):
    """Whether a JSON value has a path. `*` stands for every item. Under null there is nothing to check."""
    if not path or value is None:
        return True
    if path[0] == "*":
        return all(in_value(item, path[1:]) for item in (value.values() if isinstance(value, dict) else value))
    return path[0] in value and in_value(value[path[0]], path[1:])


@pytest.mark.parametrize("name", MANUAL["flags"])
def test_each_command_has_its_flags(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser().parse_args([name, "--help"])
    assert set(MANUAL["flags"][name]) <= set(re.findall(r"--?[\w-]+", capsys.readouterr().out))


def test_each_section_of_a_recipe_has_its_keys():
    """Another test sees to it that the reference is the schema's."""
    sections = (ROOT / "docs/recipe.md").read_text().split("\n## ")[1:]
    keys = {text.partition("\n")[0].replace("`", ""): re.findall(r"(?m)^\| `(\w+)` \|", text) for text in sections}
    for title, old_keys in MANUAL["recipe keys"].items():
        assert set(old_keys) <= set(keys[title])


@pytest.mark.parametrize("name", [*RECORDS, "deploy"])
def test_each_record_has_its_fields(name):
    record = "lmkiln.deployments.deploy:DeployResult" if name == "deploy" else f"lmkiln.tasks.{RECORDS[name]}"
    schema = resolve_name(record).model_json_schema(mode="serialization")
    paths = MANUAL["JSON fields"][name]
    assert [path for path in paths if not in_schema(schema, path.split("."), schema.get("$defs", {}))] == []


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return unpack_last(tmp_path_factory.mktemp("manual")) / "folder"


@pytest.mark.parametrize("name", CALLS)
def test_each_other_command_prints_its_fields(name, project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"The potter\n")))
    shown = []
    run_command(
        build_parser().parse_args([*CALLS[name], "--json", "--workspace", "."]), lambda own, _: shown.append(own)
    )
    (result,) = json.loads(json.dumps(shown, default=lambda record: record.model_dump(mode="json")))
    assert [path for path in MANUAL["JSON fields"][name] if not in_value(result, path.split("."))] == []


def test_only_the_fields_of_ui_are_left_to_the_tests_of_the_servers():
    assert MANUAL["JSON fields"].keys() - {*RECORDS, *CALLS, "deploy"} == {"ui"}
