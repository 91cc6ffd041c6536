import pytest
import torch
import torch.nn.functional as F

from lmkiln.modeling.common import IGNORE_INDEX
from lmkiln.modeling.models.gpt import GPT
from lmkiln.modeling.nn import loss
from lmkiln.recipes.model import GPTConfig


@pytest.fixture(params=[{}, {"kv_heads": 1, "qk_norm": False, "tie_embeddings": True}])
def model(request):
    torch.manual_seed(0)
    model = GPT(GPTConfig(width=32, layers=2, heads=4, context=12, dropout=0.2, **request.param).resolved(50))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def test_later_tokens_change_no_earlier_logit(model):
    tokens = torch.randint(50, (2, 12))
    changed = torch.cat((tokens[:, :7], (tokens[:, 7:] + 1) % 50), dim=1)
    assert torch.equal(model(tokens)[:, :7], model(changed)[:, :7])
    assert not torch.allclose(model(tokens)[:, 7], model(changed)[:, 7])


def test_a_row_does_not_depend_on_the_others(model):
    tokens = torch.randint(50, (3, 12))
    torch.testing.assert_close(model(tokens)[1], model(tokens[1:2])[0])


@torch.no_grad()
def test_the_cache_gives_the_logits_of_a_full_pass(model):
    tokens, caches = torch.randint(50, (1, 12)), model.new_caches()
    stepwise = [model(part, caches=caches) for part in tokens.split([5, *[1] * 7], dim=1)]
    torch.testing.assert_close(torch.cat(stepwise, dim=1), model(tokens)[:, 4:])


def test_recomputing_activations_changes_no_gradient(model):
    tokens, gradients = torch.randint(50, (2, 12)), []
    for model.activation_checkpointing in (False, True):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(model.train()(tokens, tokens)["loss"], list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_the_chunked_loss_and_its_gradients_equal_the_plain_ones(monkeypatch):
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    hidden, head = torch.randn(700, 16, requires_grad=True), torch.randn(40, 16, requires_grad=True)
    targets = torch.randint(40, (700,)).masked_fill(torch.rand(700) < 0.3, IGNORE_INDEX)
    plain = F.cross_entropy(hidden @ head.T, targets, reduction="sum") / 7
    chunked = loss.cross_entropy(hidden, head, targets)["loss"] / 7
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(torch.autograd.grad(chunked, (hidden, head)), torch.autograd.grad(plain, (hidden, head)))
