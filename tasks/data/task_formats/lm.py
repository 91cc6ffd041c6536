"""The data of `task: lm`: plain documents, each followed by the end token or a separator."""

import re
import sys
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.formats import shards
from ..read.formats.plain_text import chunks
from ..read.rows import Row
from .base import (
    STARTS_IN_DOCUMENT,
    AssignedBatch,
    BadRow,
    Dropped,
    EncodedBatch,
    EncodeStats,
    Example,
    TaskFormat,
    check_language_label,
    decoded,
    normalise,
)
from .batch_encoder import BatchEncoder, EncodedTexts

_MARKUP = re.compile(r"</(?:html|head|title|body|div|p|span|a|li|td|script)>|<(?:!doctype )?html[\s>]", re.I)
MARKUP_WARNING = "text with HTML markup; for the pages' text, set `extractor` on a table, or `format: html` on files"


def has_markup(text: str) -> bool:
    """Whether the text starts as a page does, or has several of a page's tags near its start."""
    if text.find("<", 0, 2000) < 0:
        return False
    tags = _MARKUP.findall(text, 0, 4000)
    return len(tags) >= (1 if text[:100].lstrip().startswith("<") else 4)


def _insert_tokens(encoded: EncodedTexts, tokens: list[int], where: NDArray[np.bool_], *, at_end: bool) -> EncodedTexts:
    """Insert `tokens` at the start or the end of each text for which `where` is true."""
    if not tokens:
        return encoded
    ends = encoded.lengths.cumsum()
    positions = (ends if at_end else ends - encoded.lengths)[where]
    ids = np.insert(encoded.ids, positions.repeat(len(tokens)), np.tile(tokens, len(positions)))
    return EncodedTexts(ids, encoded.lengths + where * len(tokens))


class LMFormat(TaskFormat):
    """A row's text column is a document. A very long one is cut into chunks, which are filtered one by one."""

    def input_columns(self, source: SourceConfig) -> list[str]:
        language_column = source.language and source.language.column
        return [source.text, language_column] if language_column else [source.text]

    def parse(self, row: Row, source: SourceConfig) -> Iterator[Example]:
        text = decoded(row.get(source.text), source.text, source)
        if not isinstance(text, str):
            kind = "null or missing" if text is None else f"{type(text).__name__}, not text"
            raise BadRow(f"`{source.text}` is {kind}")
        check_language_label(row, source, text)
        text = normalise(text, source)
        if source.collapse_whitespace and not row.is_last:  # the document goes on in the next row
            text += " "
        is_whole = row.is_first and row.is_last
        if source.truncate:
            if not row.is_first:
                return
            text = text[: source.truncate]
            is_whole = True
        if source.max_chars and (len(text) > source.max_chars or not is_whole):
            raise Dropped("too long", text)
        line = row.line
        document_chars = len(text) if is_whole else sys.maxsize
        was_extracted = row.page_bytes or row.address
        warnings = [MARKUP_WARNING] if row.is_first and not was_extracted and has_markup(text) else []
        for chunk in chunks(text):
            yield Example(chunk, [chunk], line, document_chars, warnings=warnings)
            warnings = []
            if row.is_plain_text:
                line += chunk.count("\n")

    def cache_settings(self, stage: str, source: SourceConfig, recipe: Recipe) -> JsonDict:
        if stage == "pack":
            return {"bos": recipe.data.bos, "eos": source.eos, "separator": None if source.eos else source.separator}
        return {}

    def encode(
        self, batches: Iterator[AssignedBatch], encoder: BatchEncoder, settings: JsonDict, stats: EncodeStats
    ) -> Iterator[EncodedBatch]:
        """The start token goes before a document's first chunk, and the end token or separator after its last."""
        tokenizer = encoder.tokenizer
        prefix = tokenizer.start_ids(settings["bos"])
        suffix = [tokenizer.eos] if settings["eos"] else tokenizer.encode(settings["separator"])
        schema = shards.schema(tokenizer.vocab_size)
        token_dtype = schema.field("tokens").type.value_type.to_pandas_dtype()
        stats.engine = encoder.engine
        previous_was_last = not settings.get(STARTS_IN_DOCUMENT)
        for documents, split_masks in batches:
            is_last = documents["last"].to_numpy(zero_copy_only=False)
            is_first = np.append(previous_was_last, is_last[:-1])
            previous_was_last = is_last[-1]
            for split, mask in split_masks.items():
                if not mask.any():
                    continue
                rows = documents.filter(mask)
                encoded = encoder.encode(rows["text"].to_pylist())
                encoded = _insert_tokens(encoded, suffix, is_last[mask], at_end=True)
                encoded = _insert_tokens(encoded, prefix, is_first[mask], at_end=False)
                offsets = np.append(0, encoded.lengths.cumsum())
                tokens = pa.LargeListArray.from_arrays(offsets, pa.array(encoded.ids.astype(token_dtype)))
                provenance = rows.select(schema.names[1:]).columns
                yield EncodedBatch(split, pa.record_batch([tokens, *provenance], schema=schema))
