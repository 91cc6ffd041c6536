"""DDP and FSDP against one process. A rank takes seconds to start, so each launch works through many runs."""

import json

import pytest
import torch
from safetensors import safe_open

from lmkiln.modeling.inference import TrainedModel
from support import journal, new_run
from support.training import on_ranks, same_weights, train, weights

pytestmark = pytest.mark.slow

STEPS = 12
STRATEGIES = ["ddp", "fsdp"]
KINDS = {
    "plain": {"model": {"tie_embeddings": True}, "checkpoint": {"keep": 9}},
    "accumulated": {"compute": {"micro_batch_size": 1, "activation_checkpointing": True}},
    "one row": {"train": {"steps": 20, "batch_size": 1}, "eval": {"max_tokens": 9}},
    "poisoned": {},
    "diverging": {"train": {"max_skipped": 4}},
    "dropout": {"model": {"dropout": 0.2}},
    "dropout resumed": {"model": {"dropout": 0.2}},
    "dropout on three": {"model": {"dropout": 0.2}},
    "dropout on three resumed": {"model": {"dropout": 0.2}},
    "fp16": {"compute": {"precision": "fp16"}},
    "elastic": {},
}
OPTIONS = {
    "poisoned": {"poison": [4], "poisoned_rank": 1},
    "diverging": {"poison": list(range(7, STEPS + 1)), "poisoned_rank": 1},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    runs = {}
    for kind, sections in KINDS.items():
        sections = sections | {"train": {"steps": STEPS} | sections.get("train", {})}
        for strategy in STRATEGIES:
            runs[kind, strategy] = new_run(folder, name=f"{kind} {strategy}", **sections)
        if kind in ("plain", "accumulated", "one row", "poisoned", "fp16", "elastic"):
            runs[kind, "alone"] = new_run(folder, name=f"{kind} alone", **sections)
            train(runs[kind, "alone"], **OPTIONS.get(kind, {}) | {"poisoned_rank": 0})

    def cases(kinds, **options):
        return [(runs[k, s], [f"compute.strategy={s}"], OPTIONS.get(k, options)) for k in kinds for s in STRATEGIES]

    stopped = cases(["dropout resumed", "elastic", "accumulated", "plain"], stop_at=7)
    whole = cases([kind for kind in KINDS if "three" not in kind and kind != "elastic"])
    on_ranks(2, stopped + whole, folder)
    for strategy in STRATEGIES:
        run = runs["elastic", strategy]
        run.write_recipe(run.recipe().with_overrides(["compute.devices=1"]))
        train(run, stop_at=9)
    swapped = [(runs["elastic", a], [f"compute.strategy={b}"], {}) for a, b in (STRATEGIES, STRATEGIES[::-1])]
    three = cases(["dropout on three resumed"], stop_at=7) + cases(["dropout on three", "dropout on three resumed"])
    on_ranks(3, swapped + three, folder)
    return runs


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.mark.parametrize("kind", ["plain", "accumulated", "one row", "poisoned", "elastic"])
def test_any_layout_trains_as_one_process_does(runs, kind, strategy):
    run, alone = runs[kind, strategy], runs[kind, "alone"]
    for name in ("train/loss", "train/grad_norm"):
        assert journal(run, name)[1] == pytest.approx(journal(alone, name)[1], rel=1e-5)
    for name in ("train/loss", "val/loss"):
        assert journal(run, name) == pytest.approx(journal(alone, name), abs=1e-4)
    for name in ("train/lr", "train/tokens", "train/skipped"):
        assert journal(run, name) == journal(alone, name)
    torch.testing.assert_close(weights(run), weights(alone), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["plain", "one row"])
def test_validation_on_two_ranks_equals_that_of_the_same_weights_on_one(runs, kind, strategy):
    run = runs[kind, strategy]
    alone = TrainedModel.from_run(run).evaluate(run.dataset().validation(), run.store, run.recipe().eval.max_tokens)
    assert journal(run, "val/loss")[run.total_steps] == pytest.approx(alone["val/loss"], abs=1e-6)


@pytest.mark.parametrize("kind", ["dropout", "dropout on three"])
def test_a_resume_on_the_same_layout_is_exact(runs, kind, strategy):
    assert same_weights(weights(runs[kind, strategy]), weights(runs[f"{kind} resumed", strategy]))


def test_all_ranks_diverge_together_and_keep_the_healthy_checkpoint(runs, strategy):
    run = runs["diverging", strategy]
    assert len(list(run.folder.glob("diverged-*"))) == 2
    assert (run.checkpoints.steps(), sorted(journal(run, "train/skipped"))) == ([5], [7, 8, 9, 10])


def test_fp16_stays_close_to_one_process(runs, strategy):
    assert journal(runs["fp16", strategy], "val/loss") == pytest.approx(
        journal(runs["fp16", "alone"], "val/loss"), abs=0.05
    )


def test_each_rank_writes_its_half_and_a_tied_weight_is_stored_once(runs, strategy):
    rows = []
    for path in sorted(runs["plain", strategy].checkpoints.fetch(7).glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            assert not [name for name in file.keys() if "head" in name]  # noqa: SIM118
            rows.append(
                (json.loads(file.metadata()["rows"])["model/embedding"], len(file.get_tensor("model/embedding")))
            )
    assert rows == [([0, 300], 150), ([150, 300], 150)]
