"""A model's pool of new text: which files are set aside, and whether the rest is worth a run."""

import logging
import math

from pydantic import BaseModel

from ...recipes.schema import Recipe
from ...storage.files import digest
from ...storage.run.folder import Run
from ...storage.workspace import Workspace
from ..data import clean
from ..runs.lineage import Verdict
from .new_text import NewText

log = logging.getLogger(__name__)

AUTO_SHARE = 0.07
"""`refresh.min_new: auto`. The gain from less new text is lost in the noise of the held-out set."""


class SetAside(BaseModel):
    """A new file that no refresh reads until it changes."""

    name: str
    content: str
    evidence: str
    is_unreadable: bool
    is_reported: bool = False
    """Whether a refresh has ended since, and so has told of it."""


class PoolRecord(BaseModel):
    """What a model's refreshes remember besides their runs."""

    settings: str = ""
    """A hash of the settings under which the files were set aside."""
    set_aside: list[SetAside] = []
    judged_until: int = 0
    """The last generation whose harmful files have been set aside."""
    retried_at: int = 0
    """The last generation at the time of a `--retry`. The text of the declined runs up to it counts as never tried."""
    outputs: list[str] = []
    """The cached outputs that hold the waiting text."""
    superseded_outputs: list[str] = []
    """Those that held it on earlier nights, and have not been cleared away yet."""


class Pool:
    """Reads and writes a model's PoolRecord. The caller holds the `flow_lease` of its recipe."""

    def __init__(self, model_name: str, workspace: Workspace) -> None:
        self._name = model_name
        self._workspace = workspace
        self._file = workspace.pool(model_name)
        self.record = PoolRecord(**self._file.read({}))

    def update(self, **fields: object) -> None:
        changed = self.record.model_copy(update=fields)
        if changed != self.record:
            self._file.write(changed.model_dump())
            self.record = changed

    def retry(self) -> None:
        """Forget what was set aside, and what was tried in vain."""
        latest = self._workspace.next_generation(self._name) - 1
        self.update(set_aside=[], judged_until=latest, retried_at=latest)

    def follow(self, recipe: Recipe) -> None:
        """Give the files that were set aside another chance, if the recipe now reads or judges them in another way."""
        reading = [[source.format, clean.cache_settings(source, recipe)] for source in recipe.data.training_sources]
        settings = digest([reading, recipe.refresh.model_dump(include={"screen", "tolerance", "replay", "lr_share"})])
        if settings != self.record.settings:
            self.update(settings=settings, set_aside=[])

    def is_set_aside(self, name: str, content: str) -> bool:
        return any((file.name, file.content) == (name, content) for file in self.record.set_aside)

    def keep_only(self, contents: dict[str, str]) -> None:
        """Forget the files that were set aside, and have changed or gone since."""
        self.update(set_aside=[file for file in self.record.set_aside if contents.get(file.name) == file.content])

    def set_aside(self, evidence: dict[str, str], contents: dict[str, str], *, is_unreadable: bool = False) -> None:
        """Leave these files out of later refreshes. `contents` has their hashes, by name."""
        files = [file for file in self.record.set_aside if file.name not in evidence]
        for name, why in evidence.items():
            log.warning("%s. That file is set aside", why if is_unreadable else f"{name}: {why}")
            files.append(SetAside(name=name, content=contents[name], evidence=why, is_unreadable=is_unreadable))
        self.update(set_aside=files)

    def take_verdicts(self) -> None:
        """Set aside the files that the judge has found harmful since the last call."""
        for run in self._workspace.runs_of(self._name):
            if run.manifest.generation > self.record.judged_until and (verdict := Verdict.read(run)):
                self.set_aside(verdict.harmful_files, run.manifest.new)
                self.update(judged_until=run.manifest.generation)

    def hold(self, outputs: list[str]) -> None:
        """Note the cached outputs that the waiting text is in now."""
        superseded = {*self.record.superseded_outputs, *self.record.outputs} - set(outputs)
        self.update(outputs=sorted(set(outputs)), superseded_outputs=sorted(superseded))

    def tried_in_vain(self, champion: Run, rules: str) -> list[Run]:
        """Return the runs since the champion that had these rules, and that were declined or have been replaced.

        One that was declined for harmful files, or abandoned, says nothing against the rest of its text.
        """
        return [
            run
            for run in self._workspace.runs_of(self._name)
            if run.manifest.generation > champion.manifest.generation
            and (challenge := run.manifest.challenge)
            and challenge.rules == rules
            and (verdict := Verdict.read(run))
            and not (verdict.harmful_files or verdict.is_abandoned)
            and (verdict.promoted or run.manifest.generation > self.record.retried_at)
        ]


def least_tokens(recipe: Recipe, learnt_tokens: int) -> int:
    """Return `refresh.min_new` in tokens, for a champion that has learnt so many."""
    least = AUTO_SHARE if recipe.refresh.min_new == "auto" else recipe.refresh.min_new
    return max(1, math.ceil(least if least >= 1 else least * learnt_tokens))


def untried_tokens(text: NewText, contents: dict[str, str], tried: list[Run]) -> int:
    """Return by how many tokens the waiting text differs from what these runs tried, but no more than there are."""
    earlier = {
        name: (run.manifest.new[name], tokens)
        for run in tried
        if run.manifest.challenge
        for name, tokens in run.manifest.challenge.new_tokens.items()
    }
    earlier_contents = {content for content, _ in earlier.values()}
    removed = (
        tokens
        for name, (content, tokens) in earlier.items()
        if name not in contents and content not in contents.values()
    )
    untried = sum(removed)
    for name, tokens in text.tokens.items():
        if contents[name] not in earlier_contents:
            _, earlier_tokens = earlier.get(name, ("", 0))
            untried += tokens - earlier_tokens if tokens > earlier_tokens else tokens  # appended to, or written anew
    return min(untried, text.total)
