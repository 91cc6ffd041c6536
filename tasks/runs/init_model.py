"""The model that a run starts from. It is copied, so that the run needs neither the original nor the network."""

from contextlib import nullcontext
from pathlib import Path

from ...errors import InputError
from ...modeling.hf import base_model
from ...modeling.optim import defaults
from ...recipes.fields import JsonDict
from ...recipes.model import FRESH_START_KEYS, REGULARISATION_KEYS, ModelConfig, PretrainedConfig
from ...recipes.schema import Recipe
from ...recipes.syntax import flatten
from ...storage import files
from ...storage.formats import manifest, tokenizer
from ...storage.formats.export import BASE_FOLDER, CARD, BaseModelRef, ExportManifest, is_export
from ...storage.formats.interface import max_positions, text_config
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..export import merged_model
from .named_model import find_model

_FREE_KEYS = REGULARISATION_KEYS | FRESH_START_KEYS
"""The keys of `model` in which a run may differ from its `init_from`."""


def find_init_model(recipe: Recipe, workspace: Workspace, *, weights: bool = True) -> Path | None:
    """Return the folder that `model.init_from` or `model.path` names, or None for a run that starts from scratch.

    A Hub model is downloaded; without `weights`, only its configuration and tokenizer are. For adapters, that is
    a folder with the configuration of their base.
    """
    config = recipe.model
    pretrained = isinstance(config, PretrainedConfig)
    key = "model.path" if pretrained else "model.init_from"
    name = config.path if isinstance(config, PretrainedConfig) else config.init_from
    if name is None:
        return None
    is_unknown = "/" not in name and not (workspace.run(name).exists() or recipe.locate(name).exists())
    if is_unknown and not pretrained:  # an export on the Hub has an owner in its name
        raise InputError(f"{key}: {name} is neither a finished run nor an exported folder")
    found = find_model(name, workspace, recipe.folder, key, weights=weights)
    folder = _intact_export(found, workspace, key, name) if isinstance(found, Run) else found
    if not pretrained and not is_export(folder):
        raise InputError(f"{key}: {name} is neither a finished run nor an exported folder")
    if pretrained and is_export(folder) and (exported := manifest.require(folder, ExportManifest)).has_adapters:
        assert exported.base is not None
        if weights:
            return folder
        return found.fetch_init_model() if isinstance(found, Run) else _base_without_weights(folder, exported.base)
    if (folder / base_model.ADAPTER_CONFIG).exists() and not is_export(folder):
        raise InputError(f"{key}: {name} holds adapters that lmkiln did not make; merge them into their base with peft")
    if pretrained and (weights or not _is_from_hub(folder)) and not any(folder.glob(base_model.WEIGHTS)):
        raise InputError(f"{key}: {name} has no model.safetensors, and lmkiln loads no pickles")
    return folder


def _intact_export(run: Run, workspace: Workspace, key: str, name: str) -> Path:
    """Return the export of the run that the recipe's `key` calls `name`. Raise if it has none, or a damaged one."""
    if not run.is_finished():
        if run.is_declined():
            raise InputError(f"{key}: {name} was declined, and has kept no weights. Use {run.model_name}@champion")
        raise InputError(f"{key}: the run {name} has not finished; `lmkiln export` makes a folder of a checkpoint")
    folder = run.fetch_export()
    manifest.require_intact(folder, run.export_way_out, workspace.stat_cache, editable=CARD)
    return folder


def _is_from_hub(folder: Path) -> bool:
    """Whether the folder is a download in the Hub's cache, which names it after its commit."""
    return folder.parent.name == "snapshots"


def _base_without_weights(adapters_dir: Path, base: BaseModelRef) -> Path:
    """Return a folder with the configuration of exported adapters' base."""
    if (adapters_dir / BASE_FOLDER).is_dir():
        return adapters_dir / BASE_FOLDER
    return base_model.find_base(adapters_dir, base, None)


def inherited_values(recipe: Recipe, folder: Path) -> JsonDict:
    """Return what the recipe leaves out and takes from the model in `folder`, by dotted key.

    `init_from` gives the shape, the context, the tokenizer and `data.bos`. A pretrained model shortens the default
    context to its own, and a small one raises the learning rate.
    """
    values: JsonDict = {}
    written = recipe.model.written()
    if recipe.data.bos == "auto" and "bos" in recipe.task_spec.keys and _was_trained_with_bos(folder):
        values["data.bos"] = True
    if isinstance(recipe.model, PretrainedConfig):
        context = min(recipe.model.context, max_positions(folder) or recipe.model.context)
        return values | rate_by_size(recipe, folder) | {"model.context": written.get("context", context)}
    base = manifest.require(folder, ExportManifest).model
    if base["kind"] != written.get("kind", base["kind"]) or base["kind"] == "pretrained":
        return {}  # `check_init_model` refuses it
    values["model"] = on_shape_of(base, written)
    if recipe.tokenizer.path is None:
        kept = recipe.tokenizer.model_dump(include={"add_tokens", "chat_template"}, exclude_unset=True)
        values["tokenizer"] = kept | {"kind": "pretrained", "path": recipe.model.init_from}
    return values


def rate_by_size(recipe: Recipe, folder: Path) -> JsonDict:
    """Return the learning rate under its dotted key, if it is `auto` and the pretrained model in `folder` is small."""
    config = text_config(folder)
    width = config.get("hidden_size") or config.get("n_embd")
    layers = config.get("num_hidden_layers") or config.get("n_layer") or config.get("num_layers")
    if not (isinstance(recipe.model, PretrainedConfig) and width and layers):
        return {}
    lr = defaults.lr_for_small_base(recipe, width, layers)
    return {"train.optimizer.lr": lr} if lr else {}


def _was_trained_with_bos(folder: Path) -> bool:
    """Whether it is an export whose texts began with the start token. Its run's own tokenizer does not tell."""
    return is_export(folder) and bool(tokenizer.TextTokenizer(folder).start_ids("auto"))


def on_shape_of(earlier: JsonDict, written: JsonDict) -> JsonDict:
    """Return the `model` section of a run that starts from another's weights, given what each of the two has set."""
    model = _shape(earlier) | written
    if earlier.get("moe") and written.get("moe", {}) is not None:
        model["moe"] = _shape(earlier["moe"], "moe.") | written.get("moe", {})
    return model


def _shape(section: JsonDict, prefix: str = "") -> JsonDict:
    """Return the keys of an export's `model` section, or of its `moe`, that a run inherits."""
    return {key: value for key, value in section.items() if key == "context" or prefix + key not in _FREE_KEYS}


def check_init_model(folder: Path, config: ModelConfig, tokenizer_dir: Path) -> None:
    """Refuse an `init_from` export that is damaged, or whose architecture or vocabulary is not the new run's."""
    if isinstance(config, PretrainedConfig):
        return
    if corruption := manifest.find_corruption(folder, editable=CARD):
        raise InputError(f"model.init_from: {folder}: {corruption}")
    exported = flatten(manifest.require(folder, ExportManifest).model)
    if exported["kind"] == "pretrained":
        raise InputError("model.init_from: that is a pretrained model; give it as `path`, with `kind: pretrained`")
    requested = flatten(config.model_dump(mode="json"))
    compared = [key for key in requested if key in exported and key not in _FREE_KEYS]
    differing = [key for key in compared if exported[key] != requested[key]]
    if ("moe" in requested) != ("moe" in exported):  # only a dense model has the flat key `moe`, as None
        differing.append("moe.experts")
    if differing:
        faults = (f"model.{key} is {exported.get(key)} there and {requested.get(key)} here" for key in differing)
        raise InputError(f"model.init_from: {'; '.join(faults)}")
    if _vocabulary_hash(folder) != _vocabulary_hash(tokenizer_dir):
        raise InputError("model.init_from: it has another tokenizer; leave `tokenizer` out, and its own is used")


def _vocabulary_hash(folder: Path) -> str:
    """Return a hash of the tokens and merges of the tokenizer in a folder."""
    return files.digest(files.read_json(folder / tokenizer.MODEL_FILE)["model"])


def keep_init_model(folder: Path, run: Run, config: ModelConfig) -> JsonDict:
    """Store the model that a new run starts from, with any adapters merged. Return the manifest's fields for it."""
    if not isinstance(config, PretrainedConfig):
        run.copy_init_model(list(folder.iterdir()))
        return {}
    workspace = Workspace(run.store)
    made_by = manifest.require(folder, ExportManifest) if is_export(folder) else None
    if made_by:  # or the damage would get a valid hash. Its user may have edited any file but the weights
        manifest.require_intact(folder, "Export that model again", workspace.stat_cache, prefix="model")
    has_adapters = made_by is not None and made_by.has_adapters
    with merged_model(folder, workspace) if has_adapters else nullcontext(folder) as whole:
        key = workspace.store_base(base_model.files_of(whole))
        fingerprint = base_model.fingerprint(whole, workspace.stat_cache.sha256)
    commit = whole.name if _is_from_hub(whole) and not Path(config.path).is_absolute() else None
    name = config.path if commit else str(run.store.path(key) if has_adapters else folder.resolve())
    base = BaseModelRef(name=name, commit=commit, fingerprint=fingerprint, run=made_by.run.name if made_by else None)
    return {"base": base, "base_folder": key}


def share_init_model(earlier: Run, run: Run) -> JsonDict:
    """Like `keep_init_model`, for a run that goes on from another's checkpoint. It needs only a frozen model."""
    if earlier.manifest.base:
        key = earlier.manifest.base_folder
        return {"base_folder": key or Workspace(run.store).store_base(list(earlier.fetch_init_model().iterdir()))}
    if earlier.recipe().task == "dpo":
        run.copy_init_model(list(earlier.fetch_init_model().iterdir()))
    return {}
