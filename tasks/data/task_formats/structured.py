"""What conversations and sentence pairs share: an example is stored as JSON, and becomes one row of a shard."""

from collections.abc import Callable, Iterator

import orjson
import pyarrow as pa

from ....recipes.fields import JsonDict
from ....storage.formats.tokenizer import TextTokenizer
from .base import AssignedBatch, BadRow, Dropped, EncodedBatch, EncodeStats, Place, TaskFormat
from .batch_encoder import BatchEncoder

EncodeExample = Callable[[str, str], JsonDict]
"""From a stored example and its split to a row: `tokens`, `bytes` and the task's own columns. Raises Dropped."""


def dump_json(value: object) -> str:
    """Return an example as JSON, to be hashed and held out like any text."""
    try:
        return orjson.dumps(
            value, default=lambda other: list(other) if isinstance(other, tuple) else str(other)
        ).decode()
    except orjson.JSONEncodeError as error:
        raise BadRow("the text holds a lone surrogate" if "surrogate" in str(error) else str(error)) from None


class StructuredFormat(TaskFormat):
    """A format whose examples are encoded one by one. A subclass gives the three methods below, and `plain_texts`."""

    def context_needed(self, row: JsonDict) -> int:
        """Return the least `model.context` that leaves an encoded example whole."""
        raise NotImplementedError

    def shard_schema(self, vocab_size: int) -> pa.Schema:
        """Return the shards' schema, with the task's own columns."""
        raise NotImplementedError

    def example_encoder(self, tokenizer: TextTokenizer, settings: JsonDict, stats: EncodeStats) -> EncodeExample:
        """Return the function that encodes one example."""
        raise NotImplementedError

    def encode(
        self, batches: Iterator[AssignedBatch], encoder: BatchEncoder, settings: JsonDict, stats: EncodeStats
    ) -> Iterator[EncodedBatch]:
        schema = self.shard_schema(encoder.tokenizer.vocab_size)
        encode_example = self.example_encoder(encoder.tokenizer, settings, stats)
        for documents, split_masks in batches:
            for split, mask in split_masks.items():
                rows = []
                for document in documents.filter(mask).to_pylist():
                    try:
                        rows.append(document | encode_example(document["text"], split))
                    except Dropped as dropped:
                        shown = dropped.text or "\n".join(self.plain_texts(document["text"]))
                        stats.drops.add(dropped.reason, Place(document["file"], document["line"]), shown)
                if rows:
                    yield EncodedBatch(split, pa.RecordBatch.from_pylist(rows, schema))
