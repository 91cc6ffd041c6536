"""Muon and the options of the optimizer, against plain computations."""

import pytest
import torch
import torch.nn.functional as F

from lmkiln import Recipe
from lmkiln.modeling.models.gpt import GPT
from lmkiln.modeling.optim.defaults import resolve_auto
from lmkiln.modeling.optim.muon import newton_schulz
from support import journal, new_run
from support.training import same_weights, train, trainer, weights


def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values():
    torch.manual_seed(0)
    for shape in ((24, 40), (40, 24), (3, 40, 16)):
        matrices = torch.randn(shape)
        left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
        values = values / values.norm(dim=-1, keepdim=True)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        assert 0.6 < values.min() < values.max() < 1.25
        torch.testing.assert_close(
            newton_schulz(matrices), (left * values[..., None, :] @ right).float(), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("overrides", "steps", "lr", "betas"),
    [
        ([], 100, 0.04, (0.6, 0.99)),
        ([], 600, 0.02 * 2**0.5, (0.6, 0.99)),
        ([], 50_000, 0.02, (0.6, 0.99)),
        (["task=sft"], 100, 0.02, (0.9, 0.95)),
        (["model.init_from=other", "train.optimizer.kind=muon"], 100, 0.02, (0.9, 0.95)),
        (["train.optimizer={lr: 0.01, betas: [0.8, 0.9]}"], 100, 0.01, (0.8, 0.9)),
    ],
)
def test_only_short_pretraining_gets_a_higher_rate(overrides, steps, lr, betas):
    recipe = Recipe(name="a", data={"sources": [{"name": "a", "files": "a.txt"}]}).with_overrides(overrides)
    optimizer = resolve_auto(recipe, steps).train.optimizer
    assert (optimizer.lr, optimizer.betas) == (pytest.approx(lr), betas)


def test_muon_follows_pytorchs_own(tmp_path):
    constant = {"steps": 4, "clip": None, "optimizer": {"lr": 0.04}, "schedule": {"decay": 0}}
    run = new_run(tmp_path, model={"init": "normal"}, train=constant)
    ours, model = trainer(run), GPT(run.recipe().model)
    model.load_state_dict(ours.model.model.state_dict())
    first = {name: p.detach().clone() for name, p in model.named_parameters()}
    groups = [
        {"params": [model.embedding, model.head], "lr": 0.016},
        {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 0.008},
    ]
    optimizers = [
        torch.optim.Muon(
            [p for p in model.blocks.parameters() if p.dim() == 2], lr=0.04, momentum=0.9, weight_decay=0.01
        ),
        torch.optim.AdamW(groups, betas=(0.6, 0.99), weight_decay=0),
    ]
    ours.train()
    for batch in map(ours.data.batches.batch, range(1, 5)):
        F.cross_entropy(
            model(torch.tensor(batch.tokens)).flatten(0, 1), torch.tensor(batch.targets).flatten()
        ).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    for name, own in weights(run).items():  # PyTorch's works in bf16
        assert (own - model.state_dict()[name]).norm() < 0.06 * (own - first[name]).norm(), name


def test_embedding_decay_shrinks_the_embedding_and_the_head_by_their_rate_and_nothing_else(tmp_path):
    plain, decayed = (
        trainer(new_run(tmp_path, name=name, train={"steps": 1, "schedule": {"decay": 0}, "optimizer": optimizer}))
        for name, optimizer in (("a", {"lr": 0.04}), ("b", {"lr": 0.04, "embedding_decay": 2}))
    )
    first = {name: p.detach().clone() for name, p in plain.model.parameters.items()}
    plain.train()
    decayed.train()
    for name, own in weights(plain.run).items():
        shrunk = own - 2 * {"embedding": 0.2, "head": 0.016}.get(name, 0) * first[name]
        torch.testing.assert_close(weights(decayed.run)[name], shrunk, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "sections",
    [
        {"train": {"optimizer": {"kind": "adamw8bit"}}, "model": {"width": 64}},
        {"train": {"length_warmup": {"start": 5, "increment": 4, "steps": 12}}, "model": {"mask_documents": True}},
    ],
)
def test_an_option_resumes_exactly_and_learns(tmp_path, sections):
    unbroken, broken = (new_run(tmp_path, name=name, **sections) for name in "ab")
    train(unbroken, poison=[3])
    train(broken, poison=[3], stop_at=7)
    train(broken)
    assert same_weights(weights(broken), weights(unbroken))
    assert journal(broken, "val/loss")[20] < journal(broken, "train/loss")[1] - 1


def test_8_bit_adamw_stays_near_adamw_in_a_quarter_of_the_state(tmp_path):
    runs = [
        new_run(tmp_path, name=k, model={"width": 128}, train={"optimizer": {"kind": k}})
        for k in ("adamw", "adamw8bit")
    ]
    full, small = (sum(part.tensor.nbytes for part in train(run).optimizer.state().values()) for run in runs)
    assert small < 0.27 * full
    assert journal(runs[1], "train/loss") == pytest.approx(journal(runs[0], "train/loss"), abs=0.02)
