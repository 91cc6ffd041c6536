"""The manifest of an exported model: what lmkiln needs beside transformers' own files to load it again."""

from pathlib import Path

from ...recipes.fields import JsonDict
from . import manifest
from .manifest import Manifest, Record

NATIVE = "lmkiln"
"""The architecture of a model that no transformers class can express. Its weights keep lmkiln's names."""


class BaseModelRef(Record):
    """The pretrained model that a run fine-tuned."""

    name: str
    """A Hub name, or an absolute path."""
    commit: str | None
    fingerprint: str
    """A hash of its weights."""


def describe_steps(step: int, averaged: list[int] | None) -> str:
    return f"the mean of steps {', '.join(map(str, averaged))}" if averaged else f"step {step:,}"


class WeightsRef(Record):
    """The run and the step that a model's weights come from."""

    name: str
    uid: str
    step: int
    averaged: list[int] | None = None
    """The steps, if the weights are an average of several checkpoints."""

    def describe(self) -> str:
        return describe_steps(self.step, self.averaged)


class ExportManifest(Manifest):
    """Describes a trained model. A model that is loaded from a checkpoint has one too, in memory."""

    kind: str = "export"
    run: WeightsRef
    task: str
    model: JsonDict
    """The recipe's `model` section."""
    start_token: int
    """The token that comes before a text."""
    beam: int
    base: BaseModelRef | None
    architecture: str = ""
    """The class that loads the folder."""
    logit_difference: float | None = None
    """How far the reloaded export's logits were from the model's."""

    @property
    def has_adapters(self) -> bool:
        return bool(self.model.get("lora"))


def is_export(folder: Path) -> bool:
    stored = manifest.read(folder, Manifest)
    return stored is not None and stored.kind == "export"
