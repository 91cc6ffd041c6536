"""The memory and the disk that a recipe's containers ask their cluster for, from the estimates of `lmkiln plan`."""

from collections.abc import Iterable
from typing import NamedTuple

from ..errors import KilnError
from ..recipes.schema import Recipe
from ..storage.workspace import Workspace
from ..tasks.runs.check import CHECKPOINT_BYTES, EXPORT_BYTES

_FLOW_MEMORY = 1e9  # the flow's process, with Prefect's and MLflow's clients
_CPU_RANK_MEMORY = 1e9  # a rank's libraries
_GPU_RANK_MEMORY = 3e9  # the same with CUDA's and NCCL's
_OTHER_DISK = 1e9  # logs, compiled kernels and temporary files
# The bound on a container's copies of the data. A larger corpus is read from the bucket, part by part.
_LEAST_CACHE = 2e9
_MOST_CACHE = 50e9
_USUAL_CACHE = 20e9  # where `plan` has no estimate, since the data is prepared or out of its sight


class Needs(NamedTuple):
    """A container's bytes of main memory and of disk. `cache` is the disk for copies of the data, beside `disk`."""

    memory: float
    disk: float
    cache: float


def largest(needs: Iterable[Needs]) -> Needs:
    """Return the needs of a container that does each of these jobs in turn."""
    return Needs(*map(max, zip(*needs, strict=True)))


class RecipeNeeds:
    """The needs of all of a recipe's stages. Raises KilnError if `plan` cannot size one of the models."""

    def __init__(self, recipe: Recipe, workspace: Workspace) -> None:
        from ..tasks.runs.plan import model_disk, plan  # this imports torch

        first = plan(recipe, workspace)
        self._preparing: list[Needs] = []
        self._training: list[Needs] = []  # without the ranks' own memory
        self._cpu_step = 0  # the peak of one rank's step, if it has no GPU
        for stage, report in zip(recipe.stages(), [first, *(first.then or [])], strict=True):
            if report.parameters is None:
                raise KilnError(report.problems[0])
            weights = EXPORT_BYTES * report.parameters.total
            data = report.data_stage
            cache = min(max(data.disk, _LEAST_CACHE), _MOST_CACHE) if data else _USUAL_CACHE
            # Creating a run stores the model that it starts from.
            self._preparing.append(Needs(_FLOW_MEMORY + (data.memory if data else 0), _OTHER_DISK + weights, cache))
            # A checkpoint is copied to main memory while it is written, and an export is checked against its model.
            memory = _FLOW_MEMORY + max(CHECKPOINT_BYTES * report.parameters.trainable, 2 * weights)
            disk = _OTHER_DISK + weights + model_disk(stage.checkpoint, report.steps, report.parameters)
            self._training.append(Needs(memory, disk, cache))
            self._cpu_step = max(self._cpu_step, report.memory.needed if report.memory else 0)

    def to_prepare(self) -> Needs:
        return largest(self._preparing)

    def to_train(self, ranks: int, on_gpus: bool) -> Needs:
        needs = largest(self._training)
        rank_memory = _GPU_RANK_MEMORY if on_gpus else _CPU_RANK_MEMORY + self._cpu_step
        return needs._replace(memory=needs.memory + ranks * rank_memory)
