"""Language modelling, as the loop sees it: batches, evaluation and samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ..recipes.schema import Recipe
from ..storage import shards
from ..storage.dataset import Split
from ..storage.run import Run
from ..storage.tokenizer import TextCodec
from .batches import Batch, share
from .decoding import continue_text
from .feed import cut, micro_batches
from .parallel import Replica
from .windows import Windows


@dataclass(frozen=True)
class Passage:
    """Tokens to be scored, and the size of their text."""

    tokens: shards.Tokens
    bytes: float
    documents: shards.Tokens
    """Each token's, by number."""


def held_out_passage(split: Split, root: Path, max_tokens: int) -> Passage:
    """As many whole documents as fit, picked by hash so that all files have their say.

    If not even one fits, a start of it stands in, with a like share of its bytes.
    """
    columns = []
    for index, shard in enumerate(split.shards):
        table = shards.read(root / shard.path)
        lengths = np.concatenate([np.diff(chunk.offsets) for chunk in table["tokens"].chunks])
        columns.append((table["hash"].to_numpy(), lengths, np.full(len(table), index), np.arange(len(table))))
    hashes, lengths, homes, rows = map(np.concatenate, zip(*columns, strict=True))
    order = hashes.argsort(kind="stable")
    chosen = np.sort(order[: max(1, int((lengths[order].cumsum() <= max_tokens).sum()))])
    tables = [
        shards.read(root / split.shards[i].path).take(rows[chosen][homes[chosen] == i])
        for i in np.unique(homes[chosen])
    ]
    tokens = np.concatenate([table["tokens"].combine_chunks().flatten().to_numpy() for table in tables])
    size = sum(int(table["bytes"].to_numpy().sum()) for table in tables)
    documents = np.arange(len(chosen)).repeat(lengths[chosen])
    return Passage(tokens[:max_tokens], size * min(1.0, max_tokens / len(tokens)), documents[:max_tokens])


def evaluate(
    replica: Replica, passages: dict[str, Passage], start: int, micro_batch_size: int, go_on: Callable[[], bool]
) -> dict[str, float]:
    """The `val/` metrics, with every token a target once. They mean nothing if `go_on` ever said no."""
    world, context = replica.world, replica.model.spec.context
    sums = torch.zeros(len(passages), dtype=torch.float64, device=world.device)
    for index, passage in enumerate(passages.values()):
        count = len(passage.tokens)
        arrays = {"tokens": np.append(start, passage.tokens[:-1]), "targets": passage.tokens}
        if replica.model.spec.mask_documents:
            arrays["documents"] = np.append(-1, passage.documents[:-1])
        rows = -(-count // context)
        mine = {
            name: cut(array[None].astype(np.int64), context, name)[share(rows, world.rank, world.size)]
            for name, array in arrays.items()
        }
        batch = Batch(mine.pop("tokens"), mine.pop("targets"), rows, count, mine)
        for inputs in micro_batches(batch, micro_batch_size, world):
            if not go_on():
                return {}
            sums[index] += replica(**inputs)["loss"]

    def scores(prefix: str, nats: float, scored: list[Passage]) -> dict[str, float]:
        loss = nats / sum(len(passage.tokens) for passage in scored)
        return {
            f"{prefix}/loss": loss,
            f"{prefix}/perplexity": math.exp(min(loss, 700)),
            f"{prefix}/bits_per_byte": nats / math.log(2) / sum(passage.bytes for passage in scored),
        }

    nats = world.sum(sums).tolist()
    metrics = scores("val", sum(nats), list(passages.values())) if passages else {}
    for (name, passage), own in zip(passages.items(), nats, strict=True):
        metrics |= scores(f"val/{name}", own, [passage])
    return metrics


def held_out_passages(run: Run, max_tokens: int) -> dict[str, Passage]:
    splits = {name: source.validation for name, source in run.dataset().sources.items() if source.validation.tokens}
    each = max(1, max_tokens // max(1, len(splits)))
    return {name: held_out_passage(split, run.workspace_root, each) for name, split in splits.items()}


def start_token(recipe: Recipe, codec: TextCodec) -> int:
    """The token that comes before a document's text in training."""
    if recipe.data.bos and codec.bos is not None:
        return codec.bos
    if any(source.eos for source in recipe.data.sources):
        return codec.eos
    return (codec.encode(recipe.data.sources[0].separator) or [codec.eos])[-1]


class LanguageTask:
    def __init__(self, run: Run, recipe: Recipe) -> None:
        self._eval = recipe.eval
        self._codec = TextCodec(run.tokenizer)
        self._start = start_token(recipe, self._codec)
        self._passages = held_out_passages(run, recipe.eval.max_tokens)
        self.batch = Windows(run.plan(), run.workspace_root, recipe).batch

    def evaluate(self, replica: Replica, micro_batch_size: int, go_on: Callable[[], bool]) -> dict[str, float]:
        return evaluate(replica, self._passages, self._start, micro_batch_size, go_on)

    def samples(self, replica: Replica, go_on: Callable[[], bool]) -> list[dict[str, str]]:
        return [
            {
                "prompt": prompt,
                "text": continue_text(replica, self._codec, prompt, self._eval.sampling, self._start, go_on),
            }
            for prompt in self._eval.prompts
        ]
