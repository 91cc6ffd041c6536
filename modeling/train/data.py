"""What a rank trains on and is evaluated on. What has to be downloaded arrives while it works."""

from concurrent.futures import ThreadPoolExecutor

from ...recipes.schema import Recipe
from ...storage.run.folder import Run
from ..data.batch import BatchDataset
from ..data.read_ahead import ReadAhead
from ..objectives.base import Objective
from ..objectives.scorer import EvalSet


class RunData:
    """A run's batches from `first_step` on, and its validation sets."""

    def __init__(self, run: Run, recipe: Recipe, objective: Objective, first_step: int) -> None:
        store = run.store
        mixture = run.mixture()
        self.dataset = objective.dataset(mixture, store, recipe)
        self.batches: BatchDataset = self.dataset
        """The dataset, for asking step after step."""
        self._thread = ThreadPoolExecutor(1)
        self._eval_sets = self._thread.submit(
            objective.eval_sets, run.dataset().validation(), store, recipe.eval.max_tokens
        )
        if store.has_copy("cache/pack"):
            self._eval_sets.result()
        else:
            self.batches = ReadAhead(self.dataset, mixture, store, range(first_step, (recipe.train.steps or 0) + 1))

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        return self._eval_sets.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        if isinstance(self.batches, ReadAhead):
            self.batches.close()
