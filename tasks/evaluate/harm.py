"""Finding the new files of a refresh that did harm, each with its evidence.

A challenger's gain on a file's own held-out text proves nothing: any model learns to predict wrong answers better than
one that never saw them. So each file is held against what is usual in the champion's own held-out text.
"""

from collections.abc import Hashable

from ...modeling.inference import TrainedModel
from ...storage.formats.dataset import file_id
from ...storage.run.documents import Document
from ...storage.run.folder import Run
from ..data.task_formats import TASK_FORMATS
from .exam import Comparison, Exam, Losses, compare
from .intervals import Difference

_MOST_EXAMPLES = 128
_STRICTNESS = 20  # a prompt must help at the level that would hold for so many files at once
_SHARE_OF_USUAL = 0.25  # the most that a mismatched file's prompts may help, of what those of the held-out text do
_UNLIKE = 1.5  # a file on which the champion's loss is this many times the usual is unlike what it has learnt
_USUAL = ("usual",)


class FileScreen:
    """The samples of a refresh's new files, and what the champion and the challenger make of them.

    Call `score_champion` and then `score_challenger`, so that only one of the two need be in memory.
    """

    def __init__(self, run: Run, old: list[Document], new_held_out: list[Document]) -> None:
        self._recipe = run.recipe()
        self._texts: dict[Hashable, list[Document]] = {}
        self._names = []
        self._add(_USUAL, old)
        samples = run.new_text.read() or []
        for name, content in run.manifest.new.items():
            if sample := [document for document in samples if document.file == file_id(content)]:
                self._names.append(name)
                self._add((name, "trained"), sample)
                self._add((name, "held out"), [own for own in new_held_out if own.file == file_id(content)])
        self._exam = Exam(run, self._texts)
        self._losses: dict[Hashable, Losses] = {}
        self._help: dict[Hashable, Difference | None] = {}

    def _add(self, key: Hashable, documents: list[Document]) -> None:
        """Add a text to the exam: as it is and, if its task has prompts, with each answer after another's prompt."""
        documents = sorted(documents, key=lambda document: document.hash)[:_MOST_EXAMPLES]
        stored = [document.text for document in documents]
        forms = TASK_FORMATS[self._recipe.task].mismatched(stored, self._recipe) or (stored, [])
        for form, texts in zip(("matched", "mismatched"), forms, strict=True):
            self._texts[key, form] = [Document(text, 0, 0, line) for line, text in enumerate(texts)]

    def _score(self, model: TrainedModel, key: Hashable) -> None:
        """Note the loss on a text, and by how much it is lower when each answer follows its own prompt."""
        self._losses[key] = self._exam.losses(model, (key, "matched"))
        has_prompts = len(self._texts[key, "mismatched"]) > 1
        comparison = compare(self._exam.losses(model, (key, "mismatched")), self._losses[key]) if has_prompts else None
        self._help[key] = comparison.difference if comparison else None

    def score_champion(self, champion: TrainedModel) -> None:
        for key in (_USUAL, *((name, "trained") for name in self._names)):
            self._score(champion, key)

    def score_challenger(self, challenger: TrainedModel) -> None:
        for name in filter(self._seems_mismatched, self._names):
            self._score(challenger, (name, "held out"))

    def _seems_mismatched(self, name: str) -> bool:
        """Whether the file's prompts tell the champion nothing of its answers, while the usual prompts do."""
        usual = self._help[_USUAL]
        own = self._help[name, "trained"]
        if not (usual and own and usual.sign() > 0):
            return False
        _, high = own.interval()
        return own.sign(_STRICTNESS) <= 0 and high is not None and high < _SHARE_OF_USUAL * usual.value

    def mismatched(self) -> dict[str, str]:
        """Return the evidence against each file whose answers do not belong to its prompts.

        A file of a new skill looks the same to the champion. It is cleared if the challenger has learnt that skill.
        """
        evidence = {}
        for name in filter(self._seems_mismatched, self._names):
            usual, own, learnt = (self._help[key] for key in (_USUAL, (name, "trained"), (name, "held out")))
            assert usual and own
            if own.sign(_STRICTNESS) < 0 or not (learnt and learnt.sign(_STRICTNESS) > 0):
                count = len(self._texts[(name, "trained"), "matched"])
                evidence[name] = (
                    f"its answers do not fit its prompts: mismatching {count} of them changes the champion's loss by "
                    f"{own.value:+.3f}, against {usual.value:+.3f} on the held-out text"
                )
        return evidence

    def blamed_for(self, forgetting: Comparison) -> dict[str, str]:
        """Return the evidence against each file that is unlike the old text, on which the challenger has got worse."""
        usual = self._losses[_USUAL].mean
        losses = {name: self._losses[name, "trained"].mean for name in self._names}
        return {
            name: f"the champion's loss on it is {loss:.3f}, against {usual:.3f} on the held-out text, and learning it "
            f"raised the loss on the old text from {forgetting.first:.3f} to {forgetting.second:.3f}"
            for name, loss in losses.items()
            if loss > _UNLIKE * usual
        }
