"""Real compilation, on the CPU."""

from collections import Counter

import pytest
import torch

from lmkiln.modeling.nn import loss
from support import journal, new_run
from support.training import train

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def test_compiled_blocks_and_loss_train_as_plain_ones_do(tmp_path, monkeypatch):
    # Vector instructions would take the C++ compiler most of the test's time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    runs = [new_run(tmp_path, name=str(on), train={"steps": 5}, compute={"compile": on}) for on in (False, True)]
    for run in runs:
        train(run)
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert journal(runs[1], name) == pytest.approx(journal(runs[0], name), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "compute"),
    [
        ({}, {"activation_checkpointing": True}),
        ({"mask_documents": True, "dropout": 0.1}, {}),
        ({"moe": {"experts": 4, "capacity": 1.25, "noisy": True}}, {"precision": "bf16"}),
        ({"kind": "cognet"}, {}),
    ],
)
def test_under_length_warm_up_a_block_makes_two_graphs_and_none_breaks(tmp_path, monkeypatch, model, compute):
    """The graphs are traced and differentiated as on a GPU, and then run without generating code."""
    graphs = Counter()
    real_compile = torch.compile

    def counting_compile(function, **options):
        def backend(graph, inputs):
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # this may have the tracing start again
            graphs[function.__name__] += 1
            return compiled

        key = (function.__name__, options.get("dynamic"))  # as with Inductor, like blocks share their graphs
        return real_compile(function, backend=backends.setdefault(key, backend), fullgraph=True, **options)

    backends = {}
    monkeypatch.setattr(torch, "compile", counting_compile)
    monkeypatch.setattr("lmkiln.modeling.nn.loss._compiled_chunk_loss", lambda: loss._chunk_loss_pointwise)
    settings = {"steps": 7, "length_warmup": {"start": 4, "increment": 3, "steps": 4}}
    run = new_run(tmp_path, model=model, train=settings, compute=compute | {"compile": True})
    train(run)
    assert graphs == {"forward": 2}
    assert journal(run, "train/loss")[7] < journal(run, "train/loss")[1]
