"""The data of `task: dpo`: pairs of conversations that begin alike, and end in a chosen and in a rejected reply."""

from collections.abc import Iterator
from itertools import takewhile

import orjson
import pyarrow as pa

from ....modeling.chat.conversation import Conversation
from ....recipes.fields import JsonDict
from ....recipes.schema import Recipe
from ....recipes.source import SourceConfig
from ....storage.formats import shards
from ....storage.formats.tokenizer import TextTokenizer
from ..read.rows import Row
from .base import Dropped, EncodeExample, EncodeStats, Example, dump_json
from .conversations import preference_columns
from .sft import SFTFormat, dump_conversation, load_conversation

EQUAL_SIDES = "equal sides"


def _learn_only_endings(chosen: Conversation, rejected: Conversation) -> list[Conversation]:
    """Return both sides, with only what follows their common turns learnt. Raises Dropped unless a reply differs."""
    common = 0
    for turns in zip(chosen.turns, rejected.turns, strict=False):
        one, other = (turn._replace(text=turn.text.strip(), learnt=True) for turn in turns)
        if one != other:
            break
        common += 1
    endings = [chosen.turns[common:], rejected.turns[common:]]
    if not any(endings):
        raise Dropped(EQUAL_SIDES, chosen.turns[-1].text)
    if not all(ending and ending[0].role == "assistant" for ending in endings):
        raise Dropped("different prompts", next(ending[0].text for ending in endings if ending))
    prompt = [turn._replace(learnt=turn.role != "assistant") for turn in chosen.turns[:common]]
    return [chosen._replace(turns=prompt + [turn._replace(learnt=True) for turn in ending]) for ending in endings]


class DPOFormat(SFTFormat):
    """Each side is read and encoded as a conversation of `sft` is. A pair is kept or dropped whole."""

    token_columns = ("tokens", "rejected")

    def parse(self, row: Row, source: SourceConfig) -> Iterator[Example]:
        chosen, rejected = (self._example(row, source, side) for side in preference_columns(row, source))
        sides = _learn_only_endings(load_conversation(chosen.stored), load_conversation(rejected.stored))
        unused_columns = [name for name in chosen.unused_columns if name in rejected.unused_columns]
        yield chosen._replace(stored=dump_json(list(map(dump_conversation, sides))), unused_columns=unused_columns)

    @property
    def splits_by_prompt(self) -> bool:
        """The pairs of one prompt often share a reply, so a model that learnt some would know the others."""
        return self.rules_version > 1

    def prompt_of(self, stored: str) -> str:
        chosen = load_conversation(orjson.loads(stored)[0])
        prompt = takewhile(lambda turn: not (turn.role == "assistant" and turn.learnt), chosen.turns)
        return dump_json([[turn.role, turn.text.strip()] for turn in prompt])

    def plain_texts(self, stored: str) -> list[str]:
        chosen, rejected = orjson.loads(stored)
        return list(dict.fromkeys(super().plain_texts(chosen) + super().plain_texts(rejected)))

    def system_prompt(self, stored: str) -> str | None:
        return super().system_prompt(orjson.loads(stored)[0])

    def mismatched(self, stored: list[str], recipe: Recipe) -> tuple[list[str], list[str]]:
        """A preference is mismatched when its two replies have changed places."""
        return stored, [dump_json(orjson.loads(pair)[::-1]) for pair in stored]

    def shard_schema(self, vocab_size: int) -> pa.Schema:
        """The columns of `sft` hold the chosen side, and two more the rejected one."""
        spans = pa.list_(pa.uint32())
        columns = {"spans": spans, "rejected": shards.token_list_type(vocab_size), "rejected_spans": spans}
        return shards.schema(vocab_size, columns)

    def example_encoder(self, tokenizer: TextTokenizer, settings: JsonDict, stats: EncodeStats) -> EncodeExample:
        pair_stats = EncodeStats()  # so that a pair counts once, whichever sides are cut or warned of
        encode_side = super().example_encoder(tokenizer, settings, pair_stats)

        def encode(stored: str, split: str) -> JsonDict:
            pair_stats.truncated = 0
            pair_stats.warnings.clear()
            chosen, rejected = (encode_side(side, split) for side in orjson.loads(stored))
            if chosen["tokens"] == rejected["tokens"]:
                raise Dropped(f"{EQUAL_SIDES} within model.context" if pair_stats.truncated else EQUAL_SIDES)
            stats.truncated += bool(pair_stats.truncated)
            stats.warnings.update(pair_stats.warnings.keys())
            return chosen | {"rejected": rejected["tokens"], "rejected_spans": rejected["spans"]}

        return encode
