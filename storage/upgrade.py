"""From format 1 to format 2. No other module knows what format 1 looked like.

Records are upgraded as they are read. A run is also rewritten, once, when it is next written to. The cache's outputs,
checkpoints and exports never change, so their manifests stay as they are and are upgraded at each read.

Format 1 gained fields over time, so each function here fills in only what is missing. That also makes it safe to apply
one twice, as happens after a kill in the middle of `rewrite_run`.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import yaml

from ..recipes.fields import JsonDict
from . import checksummed, checksummed_recipe, files
from .json_record import JsonRecord
from .store import Store

FORMAT_VERSION = 2

_ONE_POOL = {"shards": 2**40, "rows": 2**60}
"""Pool limits that no source reaches, so that it is shuffled as a whole."""


def upgrade_manifest(fields: JsonDict) -> JsonDict:
    """Return the fields of a manifest in today's shape. `format_version` still says what is stored."""
    if fields["format_version"] == FORMAT_VERSION:
        return fields
    match fields["kind"]:
        case "run" if fields["given"]["task"] == "translation":
            return fields | {"given": fields["given"] | {"data.bos": "auto"}}
        case "checkpoint":
            return fields | {"layout": _layout(fields["layout"])}
        case "clean" | "boilerplate" | "select":
            return fields | {"counts": _clean_counts(fields["counts"])}
        case "pack":
            nothing = {"truncated": 0, "dropped": {}, "examples": {}, "warnings": {}}
            return fields | {"counts": nothing | fields["counts"]}
    return fields


def _layout(layout: JsonDict) -> JsonDict:
    """Add `shards`. FSDP used to shard a model over all ranks."""
    return {"shards": layout["ranks"] if layout["strategy"] == "fsdp" else 1} | layout


def _clean_counts(counts: JsonDict) -> JsonDict:
    documents = counts.get("documents", counts["kept"])  # each chunk used to count as a document
    nothing = {
        "dropped_chunks": {},
        "rejections": [],
        "unused_columns": {},
        "warnings": {},
        "notes": [],
        "edits": {"dropped": {}, "examples": {}},
        "hosts": {},
        "starts_in_document": False,
        "near_the_cut": [],
    }
    return {"documents": documents, "passed_filters": documents} | nothing | counts


def upgrade_recipe(tree: JsonDict) -> JsonDict:
    """Write out, in a stored recipe, the values that the run has had for the keys that are newer than it."""
    tree["train"]["optimizer"].setdefault("embedding_decay", 0.0)
    tree["train"].setdefault("patience", None)
    tree["checkpoint"].setdefault("export", "best" if tree["task"] == "translation" else "last")
    tree.setdefault("refresh", {}).setdefault("promote", "lower")
    if tree["task"] == "translation":
        tree["model"].setdefault("embedding_init", 1.0)
        tree["data"]["bos"] = "auto"  # the task has no such key, and its default used to be false
    return tree


def upgrade_dataset(dataset: JsonDict) -> JsonDict:
    """Mark the sources of a dataset's record that the first version of the dedup stage has split."""
    for source in dataset["sources"].values():
        if source.get("held_out_chunks") is None:
            source |= {"held_out_chunks": [], "dedup_version": 1}
    return dataset


def _plan(phases: list[JsonDict]) -> list[JsonDict]:
    for phase in phases:
        for source in phase["sources"]:
            source["pool_limits"] = source.get("pool_limits") or _ONE_POOL
    return phases


def _length(length: JsonDict) -> JsonDict:
    """Turn the settings from `key=value` texts, with values as Python prints them, into a mapping."""
    if isinstance(length["settings"], dict):
        return length
    settings = {}
    for setting in length["settings"]:
        key, _, text = setting.partition("=")
        try:
            settings[key] = json.loads(text.lower())
        except ValueError:  # a name, such as `muon`
            settings[key] = text
    return length | {"settings": settings}


def _with_ending(record: JsonDict) -> JsonDict:
    """Gather a record's `ended`, `message` and `bad_input` as its `ending`, with what only the message told."""
    if "ending" in record:
        return record
    cause = record.pop("ended")
    message = record.pop("message")
    bad_input = record.pop("bad_input", False)
    shard = re.search(r"/(cache/pack/[^/\s]+)/", message)
    ending = {
        "cause": cause,
        "reason": message,
        "advice": "",
        "bad_input": bad_input,
        "damaged_output": shard and shard[1],
    }
    if cause == "diverged" and ". Try " in message:
        reason, _, remedy = message.partition(". Try ")
        ending |= {"reason": reason, "advice": f"Try {remedy}"}
    return record | {"ending": ending if cause else None}


def _attempt(record: JsonDict) -> JsonDict:
    if job := record.get("job"):  # `module:export_final_model` becomes `export`
        record["job"] = job.rpartition(":")[2].partition("_")[0]
    return _with_ending(record)


def _rank(record: JsonDict) -> JsonDict:
    if record.get("layout"):
        record["layout"] = _layout(record["layout"])
    return _with_ending(record)


_RUN_RECORDS: dict[str, Callable[[Any], Any]] = {
    "dataset.json": upgrade_dataset,
    "plan.json": _plan,
    "length.json": _length,
    "*/[0-9]*/attempt.json": _attempt,  # in `attempts` and in `jobs`
    "*/[0-9]*/rank-*.json": _rank,
}
"""The function that upgrades each of a run's JSON files, by the pattern of its name."""


class RunRecord(JsonRecord):
    """A JSON file in a run's folder. It reads in today's shape, whatever the run's format."""

    def read_stored(self) -> Any:
        runs, run_name, name = self.key.split("/", 2)
        upgrade = next((own for pattern, own in _RUN_RECORDS.items() if fnmatchcase(name, pattern)), None)
        if upgrade is None or not is_outdated(self.store, f"{runs}/{run_name}"):
            return super().read_stored()
        stored = super().read_stored()
        return None if stored is None else upgrade(stored)


def is_outdated(store: Store, run_key: str) -> bool:
    """Whether a run is stored in format 1. Ask before reading its files: another process may be rewriting them."""
    with suppress(ValueError):  # a damaged manifest is for its own reader to report
        return bool(json.loads(store.read(f"{run_key}/manifest.json") or b"{}").get("format_version") == 1)
    return False


def _changed_files(store: Store, run_key: str) -> dict[str, bytes]:
    """Return the new content of each of a run's files that the upgrade changes, by its name in the run's folder."""
    changed = {}
    for pattern in _RUN_RECORDS:
        for key in store.list(run_key, pattern):
            record = RunRecord(store, key)
            if not record.find_damage():  # which is left as it is, to be named when it is needed
                changed[key.removeprefix(f"{run_key}/")] = checksummed.encode(record.read())
    recipe = yaml.safe_load(store.fetch(f"{run_key}/recipe.yaml").read_bytes())
    changed["recipe.yaml"] = checksummed_recipe.encode(upgrade_recipe(recipe))
    return changed


def rewrite_run(store: Store, run_key: str, amend_manifest: Callable[..., None]) -> None:
    """Store an intact run of format 1 in format 2. The caller holds its lease.

    The manifest hashes `dataset.json` and `plan.json`, and no store replaces two files at once. So the manifest first
    lets go of those hashes, and takes the new ones together with the new version. After a kill at any point, the run is
    intact in format 1, and the next writer does what is left.
    """
    changed = _changed_files(store, run_key)
    hashed = ("dataset.json", "plan.json")
    listed = files.read_json(store.fetch(f"{run_key}/manifest.json"))["files"]
    others = {name: entry for name, entry in listed.items() if name not in hashed}
    amend_manifest(files=others)
    store.make_durable(run_key)  # a bucket must get the three steps in their order
    for name, content in changed.items():
        store.write(f"{run_key}/{name}", content)
    store.make_durable(run_key)
    entries = {}
    for name in hashed:
        path = store.fetch(f"{run_key}/{name}")
        entries[name] = {"size": path.stat().st_size, "sha256": files.sha256(path)}
    amend_manifest(files=entries | others, format_version=FORMAT_VERSION)
    store.make_durable(run_key)
