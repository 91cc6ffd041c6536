"""The system prompt that a run's conversations share, which the model will expect from its users."""

from collections.abc import Iterator

from ...storage.formats.dataset import Dataset
from ...storage.workspace import Workspace
from . import clean_output
from .jobs import JobRunner
from .sources import existing_outputs
from .task_formats import TASK_FORMATS
from .task_formats.sft import SFTFormat


def _system_prompts(task_format: SFTFormat, dataset: Dataset, workspace: Workspace) -> Iterator[str | None]:
    """Yield each conversation's system prompt, or None. A source whose text has left the cache yields one None."""
    for name, source in dataset.sources.items():
        if not workspace.are_intact([unit.folder for unit in source.units]):
            yield None
            continue
        for output in existing_outputs(source, name, JobRunner(workspace, None)):
            for batch in clean_output.read_batches(output, "text"):
                yield from map(task_format.system_prompt, batch["text"].to_pylist())


def shared_system_prompt(task: str, dataset: Dataset, workspace: Workspace) -> str | None:
    """Return the system prompt that every conversation has, if there is one. It reads until the first that differs."""
    task_format = TASK_FORMATS[task]
    if not isinstance(task_format, SFTFormat):
        return None
    prompts = _system_prompts(task_format, dataset, workspace)
    first = next(prompts, None)
    return first if first and all(prompt == first for prompt in prompts) else None
