"""A run's manifest, and what it says of where the run comes from."""

import uuid

from pydantic import Field

from ...recipes.fields import JsonDict
from ..formats.export import BaseModelRef
from ..formats.manifest import Manifest, Record


class Parent(Record):
    """The run and the step that another run's weights come from."""

    name: str
    uid: str
    step: int


class Trial(Record):
    """A run's place in a study."""

    study: str
    """The name of the sweep or the forecast that created it."""


class Pace(Record):
    """How a model has been trained, from which a refresh takes its own length and rate."""

    tokens: int
    """The distinct tokens that it has learnt."""
    epochs: float
    """How often it has read them."""
    lr: float
    """The peak learning rate of its first run."""


class Challenge(Record):
    """What later refreshes need to know of one that made a run."""

    given: JsonDict
    """The experiment's flat keys in the user's recipe, from which the run's own was derived."""
    written: list[str]
    """The keys that the user's recipe wrote out."""
    changes: list[str]
    """The keys in which that recipe differed from the champion's, so that the run was trained anew."""
    rules: str
    """A hash of the settings that it was trained and judged by. Under the same ones, its text is not tried again."""
    new_tokens: dict[str, int]
    """The training tokens of each new file, by name."""
    pace: Pace | None = None
    """For a run that goes on from its champion: the pace so far, this run included."""


class Provenance(Record):
    """Where a run comes from, if it does not start from scratch."""

    base: BaseModelRef | None = None
    """The pretrained model that it fine-tunes."""
    base_folder: str | None = None
    """The key of the workspace's one copy of that model. Without it, the run has its own, in `origin`."""
    start: Parent | None = None
    """The run that `model.init_from` or `model.path` named, if either named one."""
    parent: Parent | None = None
    """For a fork: where it branches."""
    remixed_at: int | None = None
    """The step after which a fork changes its parent's mixture."""
    model_name: str | None = None
    """For a refresh or a stage: the registered model that it belongs to. Any other run registers under its own name."""
    generation: int = 1
    """The run's place among those of one registered model."""
    champion: str | None = None
    """For a refresh: the run that it has to beat."""
    continues: Parent | None = None
    """For a refresh that goes on from its champion: the checkpoint that is its own step 0."""
    challenge: Challenge | None = None
    new: dict[str, str] = {}  # noqa: RUF012
    """For a refresh: the content hash of each new file, by name."""
    stage: str | None = None
    """For a later stage: its name in the recipe's `then`."""
    after: Parent | None = None
    """For a later stage: the run before it."""
    trial: Trial | None = None
    """For a run of a sweep or a forecast, which is never registered."""


class RunManifest(Manifest, Provenance):
    """What a run fixes when it is created."""

    kind: str = "run"
    uid: str = Field(default_factory=lambda: uuid.uuid4().hex)
    steps: int
    """The run's length. It is 0 under `train.minutes`, where `length.json` has it."""
    given: JsonDict = {}  # noqa: RUF012
    """The experiment's flat keys as the user's recipe had them, before any `auto` was resolved."""
    written: list[str] = []  # noqa: RUF012
    """The keys that the user's recipe wrote out."""
    folder: str = ""
    """The folder of the user's recipe file; relative to the workspace, if it lies inside."""
    system_prompt: str | None = None
    """The one that all of its conversations have, if there is one."""
    may_retire: bool = False
    """Whether a refresh may delete its checkpoints and data. A run of a release that never did so keeps them."""
