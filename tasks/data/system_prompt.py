"""The system prompt that a run's conversations share, which the model will expect from its users."""

from itertools import islice

from ...storage.formats.dataset import Dataset
from ...storage.workspace import Workspace
from . import clean_output
from .jobs import JobRunner
from .task_formats import TASK_FORMATS
from .task_formats.sft import SFTFormat

_LOOKED_AT = 2000  # conversations of each source


def shared_system_prompt(task: str, dataset: Dataset, workspace: Workspace) -> str | None:
    """Return the system prompt of each training source's first conversations, if all of them have the same."""
    task_format = TASK_FORMATS[task]
    if not isinstance(task_format, SFTFormat):
        return None
    prompts: set[str | None] = set()
    for name, source in dataset.sources.items():
        first_unit = [unit.folder for unit in source.units[:1]]
        if source.train.documents and workspace.are_intact(first_unit):
            (output,) = JobRunner(workspace, None).existing(first_unit, name)
            for batch in islice(clean_output.read_batches(output, "text"), 1):
                prompts.update(map(task_format.system_prompt, batch["text"][:_LOOKED_AT].to_pylist()))
    return prompts.pop() if len(prompts) == 1 else None
