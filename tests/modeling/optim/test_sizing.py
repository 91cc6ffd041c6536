import random

import pytest

from lmkiln.modeling.models import build_model
from lmkiln.modeling.optim import sizing
from lmkiln.recipes.model import GPTConfig


@pytest.mark.parametrize("size", sizing.SIZES[::4])
def test_a_sizes_flops_are_its_models(size):
    costs = build_model(GPTConfig(**size._asdict()).resolved(size.vocab_size), None).flop_costs()
    assert size.token_flops == pytest.approx(costs.per_token + size.context * costs.per_pair, rel=0.02)


def test_a_run_keeps_to_its_flops_and_its_text_and_fills_its_ranks():
    dice = random.Random(0)
    for _ in range(300):
        flops, text_bytes, ranks = 10 ** dice.uniform(12, 22), int(10 ** dice.uniform(5, 13)), dice.choice([1, 3, 8])
        size, batch_size, steps, share = sizing.choose(flops, text_bytes, ranks)
        tokens = steps * batch_size * size.context
        assert batch_size % ranks == 0
        assert tokens * size.token_flops == pytest.approx(share * flops, rel=0.25)
        assert tokens < 1.25 * 8 * text_bytes / 4
        assert sizing.choose(2 * flops, text_bytes).size.weights >= size.weights


def test_an_hour_of_eight_h100s_gets_about_the_size_of_gpt_2_medium():
    size, _, _, share = sizing.choose(3600 * 8 * 989e12 * 0.35, 10**11, 8)
    assert (size.width, share) == (1024, 1)
