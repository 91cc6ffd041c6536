"""The manifest of an exported model: what lmkiln needs beside transformers' own files to load it again."""

from pathlib import Path

from ...recipes.fields import JsonDict
from . import manifest
from .manifest import Manifest, Record

NATIVE = "lmkiln"
"""The architecture of a model that no transformers class can express. Its weights keep lmkiln's names."""
CARD = "README.md"
BASE_FOLDER = "base"
"""Where exported adapters have their base, if it comes with them."""


class BaseModelRef(Record):
    """The pretrained model that a run fine-tuned."""

    name: str
    """A Hub name, or an absolute path."""
    commit: str | None
    fingerprint: str
    """A hash of its weights."""
    run: str | None = None
    """The run that made it, if lmkiln did."""

    @property
    def public_name(self) -> str:
        """Its name, without any folders of this machine."""
        return self.name if self.commit else Path(self.run or self.name).name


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


class Fidelity(Record):
    """How an export, once loaded again, compares with the trained model.

    `learnt` and `deviation` are mean absolute differences of a token's log-probability, in nats.
    """

    dtype: str
    tokens: int
    is_held_out: bool
    """Whether those tokens are of the run's held-out text, and not of a built-in one."""
    learnt: float | None
    """Between the trained model and the one that its run started from; None if that is not known."""
    deviation: float
    """Between the export and the trained model."""
    is_estimate: bool = False
    """Whether `learnt` is an earlier export's, which was measured on other text."""
    too_narrow: dict[str, float] = {}  # noqa: RUF012
    """Each type that was tried and passed over, with the share that it kept."""

    @property
    def kept(self) -> float | None:
        """The share of what was learnt that the export has. Noise counts as a loss too."""
        return max(0.0, 1 - self.deviation / self.learnt) if self.learnt else None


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
    system_prompt: str | None = None
    """The one that all of its training conversations had, if there is one."""
    fidelity: Fidelity | None = None

    @property
    def has_adapters(self) -> bool:
        return bool(self.model.get("lora"))


def is_export(folder: Path) -> bool:
    stored = manifest.read(folder, Manifest)
    return stored is not None and stored.kind == "export"
