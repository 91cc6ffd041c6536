import json

import pytest

from lmkiln.modeling.train import micro_batch_search
from support import journal, new_run
from support.training import same_weights, train, trainer, weights


@pytest.mark.parametrize("budget", [50, 110, 125, 1000, 10**6])
def test_the_search_finds_the_largest_size_that_fits(budget):
    tried = []
    size = micro_batch_search.largest_fitting(lambda rows: tried.append(rows) or 100 + 10 * rows, 100, budget, 200)
    assert size == max(1, min(200, (budget - 100) // 10))
    assert max(tried) == size


def test_a_dry_run_and_a_profile_leave_the_run_as_it_would_be(tmp_path):
    plain = new_run(tmp_path, model={"dropout": 0.1})
    train(plain)
    run = new_run(tmp_path, name="b", model={"dropout": 0.1}, tracking={"profile_step": 3})
    own = trainer(run)
    micro_batch_search.dry_run_step(own.model, own.objective, own.data.batches.batch(1), 3, 16)
    own.train()
    assert same_weights(weights(run), weights(plain))
    events = json.loads((run.folder / "logs/trace-step-3-rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::embedding" for event in events) == 3
    assert 0 < journal(run, "speed/mfu")[20] < 1
