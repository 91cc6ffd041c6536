"""The models that `eval` and `compare` name: the runs that they come from, and how those differ."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...recipes.fields import JsonDict
from ...recipes.schema import EXPERIMENT
from ...recipes.syntax import flatten
from ...storage import files
from ...storage.formats import manifest, shards
from ...storage.formats.export import ExportManifest
from ...storage.run.folder import Run
from ...storage.workspace import Workspace


def run_of(uid: str, workspace: Workspace) -> Run | None:
    """Return the run with this id, if it is in the workspace."""
    return next((run for run in workspace.runs() if run.manifest.uid == uid), None) if uid else None


class History(NamedTuple):
    """The runs whose text a model has learnt: its own, and those that it started from."""

    runs: list[Run]
    is_whole: bool
    """Whether it has learnt nothing else."""


def history(uid: str, workspace: Workspace) -> History:
    """Follow the run with this id back to a start from scratch, as far as the workspace has runs and shards."""
    runs = []
    while run := run_of(uid, workspace):
        runs.append(run)
        trained = run.dataset().training_shards()
        if len(shards.existing(trained, run.store)) < len(trained) or run.manifest.base:
            break
        if run.manifest.parent and run.recipe().model.init_from:  # only the parent has a copy of that model
            uid = run.manifest.parent.uid
        elif earlier := run.manifest.continues or run.manifest.start:
            uid = earlier.uid
        elif run.has_init_model():
            uid = manifest.require(run.init_model_path, ExportManifest).run.uid
        else:
            return History(runs, True)
    return History(runs, False)


def _settings(metadata: ExportManifest, run: Run | None) -> JsonDict:
    """Return a model's settings by dotted key. Without its run, only the task and the `model` section are known."""
    if run is None:
        return flatten({"task": metadata.task, "model": metadata.model})
    tree = run.recipe().model_dump(mode="json", include=set(EXPERIMENT))
    if tree["tokenizer"]["path"]:  # the recipe's size then plays no part
        tree["tokenizer"]["vocab_size"] = run.dataset().vocab_size
    tree["data"]["decontaminate"] = [config["name"] for config in tree["data"]["decontaminate"]]
    tree["data"]["sources"] = sources = {source.pop("name"): source for source in tree["data"]["sources"]}
    for name, prepared in run.dataset().sources.items():
        if name in sources:
            contents = files.digest(sorted(file.content for file in prepared.files))[:8]
            sources[name]["(content)"] = f"{len(prepared.files):,} file(s), hash {contents}"
            sources[name]["(documents)"] = prepared.train.documents
    return flatten(tree | {"(step)": metadata.run.step})


def differences(models: Sequence[tuple[ExportManifest, Run | None]]) -> dict[str, list[Any]]:
    """Return each model's value of each key that differs. A key in brackets is a measured fact, and not a setting.

    Of a source that only some models have, just the files are shown. A model without a run counts only in its own keys.
    """
    settings = [_settings(*model) for model in models]
    known = [values for values, (_, run) in zip(settings, models, strict=True) if run]

    def is_shown(key: str) -> bool:
        if key.startswith("data.sources.") and not all(key in values for values in known):
            return key.endswith((".files", ".hub.path"))
        counted = settings if all(key in values for values in settings) else known
        differs = any(values.get(key) != counted[0].get(key) for values in counted)
        return differs or (key == "model.path" and len(counted) < 2)

    keys = dict.fromkeys(key for values in settings for key in values)
    return {key: [values.get(key) for values in settings] for key in keys if is_shown(key)}
