"""The settings and the data in which some models differ."""

from collections.abc import Sequence
from typing import Any

from ...recipes.fields import JsonDict
from ...recipes.schema import EXPERIMENT
from ...recipes.syntax import flatten
from ...storage import files
from ...storage.formats.export import ExportManifest
from ...storage.run.folder import Run


def _settings(metadata: ExportManifest, run: Run | None) -> JsonDict:
    """Return what is known of a model by dotted key. Of one whose run is not here, that is little."""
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
    """Return each model's value of each key that differs. A key in brackets is a fact, and no setting.

    A source that only some have is given by its files alone. Beside a model without a run, only what both have counts.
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
