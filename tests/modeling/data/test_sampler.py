import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from lmkiln.modeling.data import sampler
from lmkiln.modeling.data.budget import Budget
from lmkiln.modeling.data.packed import PackedDataset
from lmkiln.tasks.runs import create
from support import Prepared, write_jsonl


def windows(prepared, seed=0):
    recipe = prepared.recipe.with_values({"seed": seed})
    return PackedDataset([Budget(recipe, prepared.dataset, prepared.workspace).phase], prepared.workspace.store, recipe)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(sampler.permute_index(index, size, 99) for index in range(size)) == list(range(size))


def test_the_shuffle_leaves_no_order_and_needs_no_table():
    one, other = ([sampler.permute_index(index, 10**15, key) for index in range(3000)] for key in (1, 2))
    correlations = np.corrcoef([one[:-1], one[1:], other[:-1], range(2999)])
    assert np.abs(correlations - np.eye(4)).max() < 0.07


def test_apportioning_adds_up_never_falls_and_stays_near_the_weights():
    dice = random.Random(0)
    for _ in range(30):
        weights = [dice.random() ** 3 for _ in range(dice.randrange(1, 7))]
        first = dice.choice([0, 10**12])
        counts = [sampler.apportion(rows, weights) for rows in range(first, first + 100)]
        assert [sum(own) for own in counts] == list(range(first, first + 100))
        assert all((np.subtract(after, before) >= 0).all() for before, after in pairwise(counts))
        assert np.abs(counts[-1] - np.divide(weights, sum(weights)) * (first + 99)).max() < len(weights)


def test_one_pass_makes_every_token_a_target_across_tiny_shards(tmp_path):
    letters = iter(map(chr, range(0x4E00, 0x6000)))
    for length in (1, 31, 32, 33, 500):
        write_jsonl(tmp_path / f"c/{length}.jsonl", ["".join(next(letters) for _ in range(length))])
    sections = {
        "tokenizer": {"kind": "char", "vocab_size": 999},
        "train": {"steps": None, "epochs": 1, "batch_size": 1},
    }
    prepared = Prepared(
        tmp_path, [{"name": "s", "files": "c"}], data={"validation": 0}, model={"context": 32}, **sections
    )
    assert (
        prepared.source.train.tokens,
        Budget(prepared.recipe, prepared.dataset, prepared.workspace).steps,
    ) == (
        602,
        19,
    )
    passes = [[windows(prepared).batch(first + step) for step in range(19)] for first in (1, 20)]
    for own in passes:
        targets = Counter(token for batch in own for token in batch.targets.ravel())
        assert targets >= Counter(token for row in prepared.rows() for token in row["tokens"])
        assert all((batch.tokens[:, 1:] == batch.targets[:, :-1]).all() for batch in own)
    assert [b.tokens.tolist() for b in passes[0]] != [b.tokens.tolist() for b in passes[1]]


def test_token_shares_follow_the_weights_and_repeats_are_announced(tmp_path):
    dice, sources = random.Random(0), []
    for letters, weight, length, count in (("ab", 64, 500, 200), ("cd", 24, 20, 2000), ("ef", 12, 100, 5)):
        texts = ["".join(dice.choices(letters, k=length)) for _ in range(count)]
        path = write_jsonl(tmp_path / f"{letters}.jsonl", texts)
        sources.append({"name": letters, "files": path.name, "weight": weight, "eos": False, "separator": letters[0]})
    prepared = Prepared(tmp_path, sources, tokenizer={"kind": "char"}, data={"validation": 0}, train={"steps": 100})
    own = windows(prepared)
    text = "".join(prepared.tokenizer.decode(own.batch(step).targets.ravel().tolist()) for step in range(1, 101))
    shares = [sum(map(text.count, letters)) / len(text) for letters in ("ab", "cd", "ef")]
    assert shares == pytest.approx([0.64, 0.24, 0.12], abs=0.01)
    budget = Budget(prepared.recipe, prepared.dataset, prepared.workspace)
    assert create.data_warnings(prepared.recipe, prepared.dataset, budget) == ["source 'ef' will be read 3.0 times"]


@pytest.mark.parametrize("ranks", [2, 3, 11])
def test_ranks_slice_one_global_batch_that_the_seed_decides(tmp_path, ranks):
    prepared = Prepared(tmp_path)
    whole = windows(prepared).batch(1_000_000).tokens
    assert (
        np.concatenate([windows(prepared).batch(1_000_000, rank, ranks).tokens for rank in range(ranks)]) == whole
    ).all()
    assert (windows(prepared, seed=1).batch(1_000_000).tokens != whole).any()
