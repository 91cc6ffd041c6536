"""The chunked cross-entropy, against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from lmkiln.modeling.models import build_model
from lmkiln.modeling.models.loading import Loading
from lmkiln.modeling.models.pretrained import PLAIN_HEADS
from lmkiln.modeling.nn import loss
from lmkiln.recipes.model import PretrainedConfig

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.3}
TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 8}


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("compiled", [False, True])
def test_both_forms_give_pytorchs_loss_and_gradients(monkeypatch, smoothing, compiled):
    monkeypatch.setattr(loss, "_compiled_chunk_loss", lambda: loss._chunk_loss_pointwise)
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 8, requires_grad=True) for rows in (600, 40)]
    targets = torch.randint(40, (600,)).masked_fill(torch.rand(600) < 0.3, -100)
    ours = loss.cross_entropy(*inputs, targets, smoothing, compiled=compiled)["loss"]
    theirs = F.cross_entropy(F.linear(*inputs), targets, reduction="sum", label_smoothing=smoothing)
    results = [(total, torch.autograd.grad(total, inputs)) for total in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


def test_without_gradients_the_loss_keeps_its_bits_and_comes_with_each_tokens(monkeypatch):
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(rows, 8) for rows in (600, 40)]
    targets = torch.randint(40, (600,)).masked_fill(torch.rand(600) < 0.3, -100)
    with torch.no_grad():
        sums = loss.cross_entropy(*inputs, targets)
    assert torch.equal(sums["loss"], loss.cross_entropy(*inputs, targets)["loss"])
    torch.testing.assert_close(sums["token_losses"], F.cross_entropy(F.linear(*inputs), targets, reduction="none"))


@pytest.mark.parametrize("model_type", [*sorted(PLAIN_HEADS), "cohere", "granite", "phi"])
def test_a_pretrained_models_loss_is_that_of_its_logits_and_is_chunked_where_the_head_is_plain(tmp_path, model_type):
    settings = TEXT | (EXPERTS if "moe" in model_type else {})
    if model_type == "gemma3":
        settings = {"text_config": TEXT, "vision_config": SIZES | {"image_size": 8, "patch_size": 4}}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    loading = Loading(torch.device("cpu"), torch.float32, "training")
    model = build_model(PretrainedConfig(path="base", context=8), tmp_path, loading).eval()
    tokens, targets = torch.randint(3, 50, (2, 2, 8))
    targets[0, :3] = -100
    full_logits = []
    model.base.register_forward_hook(lambda *_: full_logits.append(True))
    ours = model(tokens, targets)["loss"]
    assert bool(full_logits) == (model_type not in PLAIN_HEADS)
    theirs = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), reduction="sum")
    embedding = model.base.get_input_embeddings().weight
    results = [(total, torch.autograd.grad(total, embedding)) for total in (ours, theirs)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
