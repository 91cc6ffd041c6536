"""`task: dpo`: its loss against TRL's, and its reference stage."""

import math
import shutil

import pytest
import torch

from lmkiln.errors import InputError
from lmkiln.modeling.data.loader import micro_batches
from lmkiln.modeling.nn import scoring
from lmkiln.modeling.objectives import dpo
from lmkiln.modeling.train import micro_batch_search, reference
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.manage.gc import collect
from lmkiln.tasks.runs import fork
from lmkiln.tasks.runs.check import check
from lmkiln.tasks.runs.inspect_batch import inspect_batch
from support import Prepared, journal, new_run
from support.families import ADAMW, PRETRAINED, write_base
from support.training import same_weights, train, trainer, weights


def from_base(folder, model=None, train=None, **sections):
    return new_run(folder, task="dpo", model=PRETRAINED | (model or {}), train=ADAMW | (train or {}), **sections)


def trl_loss(policy, base, pairs, folder, sft_weight, monkeypatch):
    import datasets
    import transformers
    import trl

    monkeypatch.setattr(trl.DPOTrainer, "_send_telemetry", lambda self: None)
    config = trl.DPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        beta=0.3,
        loss_type=["sigmoid", "sft"],
        loss_weights=[1, sft_weight],
    )
    texts = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    theirs = trl.DPOTrainer(policy, base, config, train_dataset=texts, processing_class=tokenizer)
    examples = [
        {
            "prompt_ids": pair["tokens"][: pair["spans"][0]],
            "chosen_ids": pair["tokens"][pair["spans"][0] :],
            "rejected_ids": pair["rejected"][pair["rejected_spans"][0] :],
        }
        for pair in pairs
    ]
    return theirs.compute_loss(policy.train(), theirs.data_collator(examples))


@pytest.mark.parametrize(("gpt2", "as_trees", "sft_weight"), [(False, True, 0), (False, False, 0.7), (True, True, 0.7)])
def test_the_loss_and_its_gradients_are_trls(tmp_path, monkeypatch, gpt2, as_trees, sft_weight):
    import copy

    write_base(tmp_path / "base", gpt2=gpt2, vocab_size=303)
    monkeypatch.setattr(scoring, "chunk_rows", lambda *_: 100)
    own = trainer(from_base(tmp_path, train={"beta": 0.3, "sft_weight": sft_weight}))
    model = own.model.model
    model.scores_trees = as_trees
    base = copy.deepcopy(model.inner)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.003 * torch.randn_like(parameter)
    policy = copy.deepcopy(model.inner)

    batch = own.data.dataset.batch(1)
    loss = sum(own.objective.loss(own.model, inputs, batch)[0] for inputs in micro_batches(batch, 3, own.dist))
    loss.backward()
    expected = trl_loss(policy, base, [pair for _, pair in own.data.dataset.rows(1)], tmp_path, sft_weight, monkeypatch)
    expected.backward()
    assert abs(loss.item() - math.log(2)) > 0.01
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)
    largest = max(parameter.grad.abs().max() for parameter in policy.parameters())
    for ours, theirs in zip(model.inner.parameters(), policy.parameters(), strict=True):
        assert (ours.grad - theirs.grad).abs().max() < 1e-5 * max(1, largest)


@pytest.mark.parametrize("model", [{"moe": {"experts": 4, "noisy": True}}, {"kind": "cognet"}])
def test_a_model_of_lmkilns_own_learns_the_preference_and_its_fork_keeps_the_reference(tmp_path, model):
    first = new_run(tmp_path, name="first", task="sft", model=model, train={"steps": 3})
    train(first)
    export_final_model(first)
    section = {"kind": model.get("kind", "gpt"), "init_from": "first"}
    run = new_run(tmp_path, task="dpo", model=section, train={"steps": 10, "optimizer": {"lr": 1e-3}})
    train(run)
    assert journal(run, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-4)
    assert journal(run, "train/chosen_reward")[1] == pytest.approx(0, abs=1e-5)
    assert journal(run, "val/reward_margin")[0] == pytest.approx(0, abs=1e-4)
    assert journal(run, "val/preference_accuracy")[10] == 1

    workspace = Workspace(run.store)
    twin = fork.create_fork(fork.plan_fork(run, "twin", 5, [], None), None, workspace)
    shutil.rmtree(workspace.root / "cache/reference")
    train(twin)
    assert same_weights(weights(twin), weights(run))


def test_the_noise_of_a_bases_router_is_no_reward(tmp_path):
    import transformers

    base = write_base(tmp_path / "base")
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(num_attention_heads=8, initializer_range=0.1, router_jitter_noise=0.5, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(base)
    run = from_base(tmp_path, train={"steps": 1})
    train(run)
    assert journal(run, "train/chosen_reward")[1] == pytest.approx(0, abs=1e-4)


def test_the_reference_is_computed_once_in_pieces_and_kept_by_gc(tmp_path, monkeypatch):
    write_base(tmp_path / "base")
    monkeypatch.setattr(reference, "_PIECE_ROWS", 50)
    scored = []
    real = dpo.score_pairs
    monkeypatch.setattr(dpo, "score_pairs", lambda scorer, rows: scored.append(len(rows)) or real(scorer, rows))
    run = from_base(tmp_path, {"lora": {"rank": 2}}, {"steps": 2})
    own = trainer(run)
    assert (sum(scored), max(scored), len(own.objective.frozen_models["reference"].scores)) == (120, 50, 120)
    micro_batch_search.dry_run_step(own.model, own.objective, own.data.dataset.batch(1), 2, run.recipe().row_length)
    own.train()
    collect(Workspace(run.store), delete=True)
    trainer(from_base(tmp_path, train={"beta": 0.5}, name="other"))
    assert sum(scored) == 120

    write_base(tmp_path / "another base", seed=1)
    trainer(from_base(tmp_path, {"path": "another base"}, name="third"))
    assert sum(scored) == 240
    chosen, rejected = inspect_batch(run, 1).model_dump()["rows"][0]["pieces"]
    assert chosen["spans"][0] == rejected["spans"][0]
    assert [own["spans"][1]["text"].removesuffix("<eos>").isupper() for own in (chosen, rejected)] == [False, True]


def test_it_needs_a_model_to_start_from(tmp_path):
    with pytest.raises(InputError, match="tunes a trained model"):
        check(Prepared(tmp_path, task="dpo", dry=True).spec)
