"""What every family must do, on the one loop."""

from functools import cache

import pytest
import torch

import lmkiln
from lmkiln.modeling.inference import TrainedModel
from support import journal, new_run
from support.families import FAMILIES, noisy, write_base
from support.training import on_ranks, same_weights, train, weights

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("families") / "base").parent


def short(sections, **more):
    evaluation = {"max_tokens": 300, "sampling": {"max_new_tokens": 2}} | more.pop("eval", {})
    return sections | {"train": sections.get("train", {}) | {"steps": 6}, "eval": evaluation} | more


@pytest.fixture(scope="module")
def plain(folder):
    """Return a function that gives a family's run on one rank, trained once for all the tests."""

    @cache
    def trained(family):
        run = new_run(folder, name=f"{family} plain", **short(FAMILIES[family]))
        train(run)
        return run

    return trained


def first_loss(run):
    return (journal(run, "train/preference_loss") or journal(run, "train/loss"))[1]


@each_family
def test_it_resumes_exactly_learns_and_is_causal(folder, family):
    unbroken, broken = (new_run(folder, name=f"{family} {own}", **short(noisy(FAMILIES[family]))) for own in "ab")
    train(unbroken)
    train(broken, stop_at=3)
    train(broken)
    assert same_weights(weights(broken), weights(unbroken))
    assert journal(broken, "val/preference_loss" if "dpo" in family else "val/loss")[6] < first_loss(broken)

    parallel = TrainedModel.from_run(broken).parallel

    def model(tokens):
        return parallel(tokens, **{"source": tokens[:, :5]} if family == "translation" else {})

    tokens = torch.randint(4, 300, (3, 12), generator=torch.Generator().manual_seed(0))
    changed = torch.cat((tokens[:, :7], tokens[:, 7:] - 1), dim=1)
    with torch.no_grad():
        torch.testing.assert_close(model(tokens)[:, :7], model(changed)[:, :7], atol=1e-5, rtol=0)
        assert not torch.allclose(model(tokens)[:, 7], model(changed)[:, 7], atol=1e-3)
        torch.testing.assert_close(model(tokens)[1], model(tokens[1:2])[0], atol=1e-5, rtol=0)


@each_family
def test_in_bf16_it_holds_only_bf16_weights_and_gives_about_the_same_logits(folder, plain, family):
    run = plain(family)
    full, half = (lmkiln.load(run.name, folder / "workspace", precision=precision) for precision in (None, "bf16"))
    sizes = [sum(p.nbytes for p in model.parallel.model.parameters()) for model in (full, half)]
    assert sizes[1] <= sizes[0] * {"lora": 0.6, "dpo": 0.6, "qlora": 1}.get(family, 0.5)  # adapters stay in fp32
    inputs = ([5, 6, 7], [8, 9] if family == "translation" else None)
    assert 0 < (half.logits(*inputs) - full.logits(*inputs)).abs().median() < 0.05
    assert isinstance(half.generate("The potter", max_new_tokens=3), str)


def assert_alike(run, other):
    for name in ("train/loss", "train/grad_norm", "moe/balance"):
        assert journal(run, name).get(1, 0) == pytest.approx(journal(other, name).get(1, 0), rel=1e-5)
    assert journal(run, "val/loss")[6] == pytest.approx(journal(other, "val/loss")[6], abs=1e-3)
    for name in ("train/loss", "moe/balance"):
        assert journal(run, name) == pytest.approx(journal(other, name), abs=1e-3)


@each_family
def test_accumulating_recomputing_and_evaluating_change_nothing(folder, plain, family):
    other = {"compute": {"micro_batch_size": 1, "activation_checkpointing": True}, "eval": {"every": 2}}
    split = new_run(folder, name=f"{family} split", **short(FAMILIES[family], **other))
    train(split)
    assert_alike(split, plain(family))


@pytest.fixture(scope="module")
def spread(folder):
    runs = {(f, s): new_run(folder, name=f"{f} {s}", **short(FAMILIES[f])) for f in FAMILIES for s in ("ddp", "fsdp")}
    cases = [(run, [f"compute.strategy={s}", "compute.micro_batch_size=2"]) for (_, s), run in runs.items()]
    on_ranks(2, [(*case, {"stop_at": 3}) for case in cases] + [(*case, {}) for case in cases], folder)
    return runs


@pytest.mark.slow
@each_family
def test_two_ranks_train_as_one_does(spread, plain, family):
    for strategy in ("ddp", "fsdp"):
        assert_alike(spread[family, strategy], plain(family))
        torch.testing.assert_close(weights(spread[family, strategy]), weights(plain(family)), atol=5e-3, rtol=0)
