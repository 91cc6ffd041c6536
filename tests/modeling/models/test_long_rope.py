"""Under LongRoPE, a row's scores are those that transformers gives it alone."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import lmkiln
from lmkiln.modeling.data.prefix_tree import Request
from support.bases import long_rope, write_family

LENGTHS = (10, 33, 34, 60)  # the inputs of the second just fit the short context


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Return the model, some rows, and the log-probability of each row's last three tokens."""
    folder = write_family(tmp_path_factory.mktemp("rope") / "base", "Phi-3", **long_rope(32))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    rows = [torch.randint(300, (length,), generator=torch.Generator().manual_seed(length)) for length in LENGTHS]
    with torch.no_grad():
        log_probs = [theirs(row[None, :-1]).logits[0].log_softmax(-1).gather(1, row[1:, None]) for row in rows]
    return lmkiln.load(folder), rows, [own[-3:].sum().item() for own in log_probs]


@pytest.mark.parametrize("choices", [1, 2])
def test_a_questions_score_does_not_depend_on_a_long_one_in_its_batch(case, choices):
    model, rows, expected = case
    groups = [[Request(row.tolist(), 3), Request([*row[:-3].tolist(), 1, 2], 2)][:choices] for row in rows]
    np.testing.assert_allclose(model.scorer.likelihoods(groups)[0][::choices], expected, atol=1e-4)


def test_a_padded_rows_loss_does_not_either(case):
    model, rows, expected = case
    tokens = torch.zeros(len(rows), max(LENGTHS), dtype=torch.long)
    targets = torch.full_like(tokens, -100)
    for index, row in enumerate(rows):
        tokens[index, : len(row) - 1] = row[:-1]
        targets[index, len(row) - 4 : len(row) - 1] = row[-3:]
    with torch.no_grad():
        losses = model.parallel(tokens, targets=targets)["token_losses"]
    np.testing.assert_allclose(-losses.view_as(tokens).sum(1), expected, atol=1e-4)
