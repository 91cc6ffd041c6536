"""The data of `task: translation`: sentence pairs."""

import re
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import orjson
import pyarrow as pa

from ....modeling.chat.messages import as_text, parse_literal
from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.formats import shards
from ....storage.formats.tokenizer import TextTokenizer
from ..filters import language
from ..read.rows import Row
from .base import BadRow, Dropped, EncodeExample, EncodeStats, Example, StructuredFormat, decoded, dump_json, normalise

MAX_SIDE_CHARS = 100_000
_CALIBRATION_ROWS = 1000
_EVEN_RATIO = 1.5  # a corpus whose sides usually differ by less counts as even, so that no sample's noise moves it


def with_languages(row: Row) -> Row:
    """Return the row with a cell for each language of its `translation` cell, as the Hub's datasets have one."""
    by_language = parse_literal(row.cells.get("translation") or row.cells.get("Translation"))
    return row._replace(cells=row.cells | by_language) if isinstance(by_language, dict) else row


def _side(row: Row, column: str, source: SourceConfig) -> str:
    value = decoded(row.get(column), column, source)
    if isinstance(value, str | int | float):
        return as_text(value).strip()
    if not row.has(column):
        raise BadRow(f"no `{column}` among {list(row.flat_cells())[:20]}")
    raise BadRow(f"`{column}` is null" if value is None else f"`{column}` is {type(value).__name__}, not text")


def _bytes_per_char(text: str) -> float:
    return len(text.encode()) / len(text)


@dataclass(frozen=True)
class TranslationFormat(StructuredFormat):
    """A row is a sentence pair. The filters see each side by itself, and the pair is kept or dropped whole."""

    usual_ratio: float = 1.0
    """The corpus's usual size of a target over that of its source, in bytes."""

    holds_out_unfiltered = True
    token_columns = ("tokens", "source")

    def calibrated(self, rows: Iterator[Row], source: SourceConfig) -> "TranslationFormat":
        """Take the median ratio of the first pairs. Hindi has three times the bytes of the same sentence in English."""
        if not source.max_length_ratio:
            return self
        pairs = []
        for row in islice(rows, _CALIBRATION_ROWS):
            with suppress(Dropped):
                pairs += [example.texts for example in self.parse(row, source) if all(example.texts)]
        if not pairs:
            return self
        ratios = [len(target.encode()) / len(original.encode()) for original, target in pairs]
        # Two more votes, for sides of as many characters, keep a corpus of one or two pairs from being its own measure.
        originals, targets = map("".join, zip(*pairs, strict=True))
        ratios += [_bytes_per_char(targets) / _bytes_per_char(originals)] * 2
        ratio = statistics.median(ratios)
        return replace(self, usual_ratio=1.0 if 1 / _EVEN_RATIO < ratio < _EVEN_RATIO else ratio)

    def parse(self, row: Row, source: SourceConfig) -> Iterator[Example]:
        row = with_languages(row)
        sides = [_side(row, str(column), source) for column in (source.source, source.target)]
        if max(map(len, sides)) > MAX_SIDE_CHARS:
            raise Dropped("too long", sides[0])
        if source.join_bpe:
            sides = [re.sub(r"@@( |$)", "", side) for side in sides]
        texts = [normalise(side, source) for side in sides]
        yield Example(dump_json([["source", texts[0]], ["target", texts[1]]]), texts, row.line)

    def plain_texts(self, stored: str) -> list[str]:
        return [text for _, text in orjson.loads(stored)]

    def mismatched(self, stored: list[str], recipe: Recipe) -> tuple[list[str], list[str]]:
        pairs = [orjson.loads(example) for example in stored]
        neighbours = zip(pairs, pairs[1:] + pairs[:1], strict=True)
        swapped = ([own[0], other[1]] if recipe.data.reverse else [other[0], own[1]] for own, other in neighbours)
        return stored, list(map(dump_json, swapped))

    def drop_reason(self, example: Example, source: SourceConfig) -> str | None:
        if not all(example.texts):
            return "empty"
        # The side that is usually larger is scaled down. Ten more bytes spare short pairs, whose ratios vary most.
        scales = (min(1, self.usual_ratio), min(1, 1 / self.usual_ratio))
        shorter, longer = sorted(len(t.encode()) * scale + 10 for t, scale in zip(example.texts, scales, strict=True))
        if source.max_length_ratio and longer > source.max_length_ratio * shorter:
            return "length ratio"
        languages = {"source": source.source_language, "target": source.target_language}
        for (side, config), text in zip(languages.items(), example.texts, strict=True):
            if config and (reason := language.drop_reason(language.kept_labels(config), config.threshold, text)):
                return f"{side} {reason}"
        return None

    def filter_names(self, source: SourceConfig) -> list[str]:
        return [key for key in ("max_length_ratio", "source_language", "target_language") if getattr(source, key)]

    def holdout_target(self, examples: int, text_bytes: int) -> float:
        """Hold out about 2,000 pairs."""
        return 2000 / max(1, examples)

    def cache_settings(self, stage: str, source: SourceConfig, recipe: Recipe) -> JsonDict:
        settings: dict[str, JsonDict] = {
            "clean": {"task": recipe.task},
            "dedup": {"test": recipe.data.test, "overlap": recipe.data.overlap},
            "pack": {"task": recipe.task, "context": recipe.model.context, "reverse": recipe.data.reverse},
        }
        return settings[stage]

    def shard_schema(self, vocab_size: int) -> pa.Schema:
        """`tokens` is the target side. `reference` is its raw text, since a tokenizer may not give that back."""
        columns = {"source": shards.token_list_type(vocab_size), "reference": pa.large_string()}
        return shards.schema(vocab_size, columns)

    def example_encoder(self, tokenizer: TextTokenizer, settings: JsonDict, stats: EncodeStats) -> EncodeExample:
        """Both sides get the end token. Only a training pair is dropped for its length."""

        def encode(stored: str, split: str) -> JsonDict:
            source_text, target_text = self.plain_texts(stored)
            if settings["reverse"]:
                source_text, target_text = target_text, source_text
            source = tokenizer.encode(source_text)
            target = tokenizer.encode(target_text)
            if split == "train" and max(len(source), len(target)) > settings["context"]:
                raise Dropped("longer than model.context")
            return {
                "source": [*source, tokenizer.eos],
                "tokens": [*target, tokenizer.eos],
                "reference": target_text,
                "bytes": len(target_text.encode()),
            }

        return encode
