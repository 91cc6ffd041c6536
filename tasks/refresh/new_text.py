"""The new text in a refresh's prepared dataset: how much each file has, and a sample of it."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from ...storage.formats import shards
from ...storage.formats.dataset import NEW_SUFFIX, Dataset
from ...storage.run.documents import Document
from ...storage.workspace import Workspace
from ..data.jobs import JobRunner
from ..data.sources import existing_outputs
from ..runs.held_out import fair_sample, read_clean

_FILE_SAMPLE_TOKENS = 2**15
_ALL_SAMPLE_TOKENS = 2**22
_JUDGED_FILE_TOKENS = 2**13
_ALL_JUDGED_TOKENS = 2**18


@dataclass(frozen=True)
class NewText:
    """The new training text of each file that has some, by the file's name."""

    tokens: dict[str, int]
    samples: dict[str, list[Document]]
    is_any_held_out: bool = False

    @property
    def total(self) -> int:
        return sum(self.tokens.values())

    def for_the_judge(self) -> list[Document]:
        """Return a smaller sample, which a model can score in a part of the time that training takes."""
        budget = min(_JUDGED_FILE_TOKENS, _ALL_JUDGED_TOKENS // max(1, len(self.samples)))
        return [document for sample in self.samples.values() for document in fair_sample([sample], budget)]

    @classmethod
    def of(cls, dataset: Dataset, workspace: Workspace) -> "NewText":
        parts = {name: source for name, source in dataset.sources.items() if name.endswith(NEW_SUFFIX)}
        names = {file.id: file.name for part in parts.values() for file in reversed(part.files)}
        budget = min(_FILE_SAMPLE_TOKENS, _ALL_SAMPLE_TOKENS // max(1, len(names)))
        tokens: Counter[str] = Counter()
        samples: defaultdict[str, list[Document]] = defaultdict(list)
        for part_name, part in parts.items():
            sampled = [np.empty(0, np.uint64)]
            for rows in shards.read_each([shard.path for shard in part.train.shards], workspace.store):
                files, hashes, lengths = rows["file"].to_numpy(), rows["hash"].to_numpy(), shards.lengths(rows)
                for file in np.unique(files).tolist():
                    own = files == file
                    tokens[names[file]] += int(lengths[own].sum())
                    sampled.append(hashes[own][shards.lowest_hashes(hashes[own], lengths[own], budget)])
            outputs = existing_outputs(part, part_name, JobRunner(workspace, None))
            for document in read_clean(outputs, np.concatenate(sampled)):
                samples[names[document.file]].append(document)
        return cls(dict(sorted(tokens.items())), dict(samples), any(part.validation.tokens for part in parts.values()))
