"""What a rank trains on and is evaluated on. From a bucket, both arrive while it works."""

from concurrent.futures import ThreadPoolExecutor

from ...recipes.schema import Recipe
from ...storage.bucket.store import BucketStore
from ...storage.run.folder import Run
from ..data.batch import BatchDataset
from ..data.read_ahead import ReadAhead
from ..objectives.base import EvalSet, Objective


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
        if isinstance(store, BucketStore):
            self.batches = ReadAhead(self.dataset, mixture, store, recipe.train.steps or 0)
            self.batches.start(first_step)
        else:
            self._eval_sets.result()

    @property
    def eval_sets(self) -> dict[str, EvalSet]:
        return self._eval_sets.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        if isinstance(self.batches, ReadAhead):
            self.batches.close()
