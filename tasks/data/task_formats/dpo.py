"""The data of `task: dpo`: pairs of conversations that begin alike, and end in a chosen and in a rejected reply."""

from collections.abc import Iterator
from itertools import takewhile

import orjson
import pyarrow as pa

from ....modeling.chat.conversation import Conversation
from ....recipes.fields import JsonDict
from ....recipes.source import SourceConfig
from ....storage.formats import shards
from ....storage.formats.tokenizer import TextTokenizer
from ..read.rows import Row
from .base import Dropped, EncodeExample, EncodeStats, Example, StructuredFormat, dump_json
from .conversations import preference_columns
from .sft import SFTFormat, dump_conversation, load_conversation

EQUAL_SIDES = "equal sides"

_SFT = SFTFormat()


def _learning_the_difference(chosen: Conversation, rejected: Conversation) -> Iterator[Conversation]:
    """Yield both, with just the replies after their common turns learnt. Raises Dropped unless they part at a reply."""
    said = ([turn._replace(text=turn.text.strip(), learnt=True) for turn in side.turns] for side in (chosen, rejected))
    common = len(list(takewhile(lambda turns: turns[0] == turns[1], zip(*said, strict=False))))
    endings = [side.turns[common:] for side in (chosen, rejected)]
    if not any(endings):
        raise Dropped(EQUAL_SIDES, chosen.turns[-1].text)
    if not all(ending and ending[0].role == "assistant" for ending in endings):
        raise Dropped("different prompts", next(ending[0].text for ending in endings if ending))
    prompt = [turn._replace(learnt=turn.role != "assistant") for turn in chosen.turns[:common]]
    return (chosen._replace(turns=prompt + [turn._replace(learnt=True) for turn in ending]) for ending in endings)


class DPOFormat(StructuredFormat):
    """Each side is read and encoded as `sft` does a conversation. A pair is kept or dropped whole."""

    def parse(self, row: Row, source: SourceConfig) -> Iterator[Example]:
        chosen, rejected = (_SFT.example_of(row, source, side) for side in preference_columns(row, source))
        sides = _learning_the_difference(load_conversation(chosen.stored), load_conversation(rejected.stored))
        unused_columns = [name for name in chosen.unused_columns if name in rejected.unused_columns]
        yield chosen._replace(stored=dump_json(list(map(dump_conversation, sides))), unused_columns=unused_columns)

    def plain_texts(self, stored: str) -> list[str]:
        return list(dict.fromkeys(text for side in orjson.loads(stored) for text in _SFT.plain_texts(side)))

    cache_settings = _SFT.cache_settings  # which name the task

    def shard_schema(self, vocab_size: int) -> pa.Schema:
        """The columns of `sft` hold the chosen side, and two more the rejected one."""
        spans = pa.list_(pa.uint32())
        columns = {"spans": spans, "rejected": shards.token_list_type(vocab_size), "rejected_spans": spans}
        return shards.schema(vocab_size, columns)

    def context_needed(self, row: JsonDict) -> int:
        return max(len(row["tokens"]), len(row["rejected"])) - 1

    def example_encoder(self, tokenizer: TextTokenizer, settings: JsonDict, stats: EncodeStats) -> EncodeExample:
        of_the_pair = EncodeStats()
        encode_side = _SFT.example_encoder(tokenizer, settings, of_the_pair)

        def encode(stored: str, split: str) -> JsonDict:
            of_the_pair.truncated = 0
            of_the_pair.warnings.clear()
            chosen, rejected = (encode_side(side, split) for side in orjson.loads(stored))
            if chosen["tokens"] == rejected["tokens"]:
                raise Dropped(f"{EQUAL_SIDES} within model.context" if of_the_pair.truncated else EQUAL_SIDES)
            stats.truncated += bool(of_the_pair.truncated)
            stats.warnings.update(of_the_pair.warnings.keys())
            return chosen | {"rejected": rejected["tokens"], "rejected_spans": rejected["spans"]}

        return encode
