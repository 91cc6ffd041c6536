"""Each CUDA path against the plain one. They need only the trainer's dependencies and pytest."""

from importlib.util import find_spec

import gpu_checks
import pytest
import torch
from synthetic import launch, synthetic_run

from lmkiln import load
from lmkiln.modeling.distributed.context import DistContext
from lmkiln.modeling.distributed.parallel_model import ParallelModel
from lmkiln.modeling.generate.beam_search import beam_search
from lmkiln.modeling.inference import TrainedModel
from lmkiln.modeling.models import build_model
from lmkiln.modeling.objectives.benchmark import Benchmark
from lmkiln.recipes.model import Seq2SeqConfig
from lmkiln.storage import files
from lmkiln.storage.formats.benchmark import Question
from lmkiln.storage.run.attempts import ExecutionConfig

pytestmark = pytest.mark.gpu

MODEL = {"width": 128, "layers": 2, "heads": 4, "kv_heads": 2, "context": 256}
PLAIN = {"device": "cpu", "precision": "fp32"}


def trained(folder, name, compute, model=(), optimizer=()):
    return synthetic_run(
        folder,
        name,
        512,
        model=MODEL | dict(model),
        train={"steps": 8, "batch_size": 6, "optimizer": dict(optimizer)},
        checkpoint={"every": 4},
        tracking={"log_every": 1},
        compute={"device": "cuda", "devices": 1, "compile": False} | compute,
    )


def curve(run):
    return [line[name] for line in launch(run) for name in ("train/loss", "train/grad_norm")]


def needs_module(name):
    return pytest.mark.skipif(not find_spec(name), reason=f"needs {name}")


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")


ADAMW, MASKED = {"kind": "adamw"}, {"mask_documents": True}
PATHS = [
    pytest.param({"precision": "fp32", "tf32": False}, {}, ADAMW, 1e-3, id="fp32 with prefetch and a trial"),
    pytest.param({"precision": "fp32", "micro_batch_size": 4}, {}, ADAMW, 1e-2, id="tf32"),
    pytest.param({"precision": "fp16"}, {}, ADAMW, 5e-2, id="fp16"),
    pytest.param({}, {}, {}, 5e-2, id="bf16 with Muon"),
    pytest.param({"compile": True, "activation_checkpointing": True}, {}, ADAMW, 5e-2, id="compiled"),
    pytest.param({}, {"moe": {"experts": 16, "capacity": 1.25}}, ADAMW, 5e-2, id="grouped experts"),
    pytest.param({"attention": "sdpa"}, MASKED, ADAMW, 5e-2, id="masked"),
    pytest.param({"attention": "flash"}, {}, ADAMW, 5e-2, id="flash", marks=needs_module("flash_attn")),
    pytest.param({"attention": "flash"}, MASKED, ADAMW, 5e-2, id="flash masked", marks=needs_module("flash_attn")),
    pytest.param({"compile": True}, {"moe": {"experts": 16}}, ADAMW, 5e-2, id="compiled experts"),
    pytest.param({"strategy": "ddp", "micro_batch_size": 2}, {}, {}, 5e-2, id="ddp on one rank"),
    pytest.param({"strategy": "fsdp", "micro_batch_size": 2}, {}, {}, 5e-2, id="fsdp on one rank"),
    pytest.param({"devices": 2, "strategy": "ddp"}, {}, {}, 5e-2, id="ddp", marks=needs_gpus(2)),
    pytest.param({"devices": 2, "strategy": "fsdp"}, {}, {}, 5e-2, id="fsdp", marks=needs_gpus(2)),
]


@pytest.mark.parametrize(("compute", "model", "optimizer", "tolerance"), PATHS)
def test_losses_and_gradient_norms_follow_the_cpus(tmp_path, compute, model, optimizer, tolerance):
    plain = curve(trained(tmp_path, "plain", PLAIN, model, optimizer))
    assert curve(trained(tmp_path, "fast", compute, model, optimizer)) == pytest.approx(plain, rel=tolerance)


@pytest.mark.parametrize(
    "optimizer", [{}, pytest.param({"kind": "adamw8bit", "paged": True}, marks=needs_module("bitsandbytes"))]
)
def test_a_deterministic_resume_is_exact(tmp_path, optimizer):
    run, weights = trained(tmp_path, "exact", {"deterministic": True}, {"dropout": 0.1}, optimizer), []
    for _ in range(2):
        launch(run)
        weights.append(TrainedModel.from_run(run).parallel.model.state_dict())
        files.remove(run.checkpoints.fetch(8))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "cognet"},
        pytest.param({"kind": "pretrained", "path": "base", "lora": {}}, marks=needs_module("peft")),
        pytest.param(
            {"kind": "pretrained", "path": "base", "lora": {}, "quantize": "nf4"}, marks=needs_module("bitsandbytes")
        ),
    ],
)
def test_the_other_families_follow_the_cpu_through_a_length_warm_up(tmp_path, model):
    sections = {"model": model | {"context": 256}, "tracking": {"log_every": 1}}
    sections["train"] = {"steps": 6, "batch_size": 4, "length_warmup": {"steps": 4}}
    base = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    runs = [
        synthetic_run(tmp_path, name, 512, base=base, compute=own, **sections)
        for name, own in (("a", PLAIN), ("b", {"devices": 1}))
    ]
    assert curve(runs[1]) == pytest.approx(curve(runs[0]), rel=5e-2)


@pytest.mark.parametrize("name", gpu_checks.RUNS)
def test_a_run_evaluates_stops_resumes_and_exports(tmp_path, name):
    assert "cuda" in gpu_checks.short_run(name, tmp_path)["layout"]


def test_a_loaded_model_takes_two_bytes_a_parameter(tmp_path):
    run = trained(tmp_path, "loaded", {}, {"width": 1024})
    launch(run)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = load(run.name, tmp_path)
    assert torch.cuda.max_memory_allocated() - before < 2.1 * model.parallel.model.parameter_counts().total


def test_the_encoder_decoder_and_its_search_follow_the_cpu():
    execution = ExecutionConfig(device="cpu", ranks=1, strategy="ddp", precision="fp32", micro_batch_size=1, threads=1)
    source, results = torch.tensor([[5, 6, 7, 2], [8, 2, -1, -1]]), []
    for device in map(torch.device, ("cpu", "cuda")):
        parallel = ParallelModel(build_model(Seq2SeqConfig(dropout=0).resolved(50)), DistContext(device), execution)
        torch.manual_seed(0)
        for parameter in parallel.parameters.values():
            parameter.data.copy_(0.2 * torch.randn(parameter.shape))
        tokens = source.clamp(min=0).to(device)
        parallel(tokens, tokens, source.to(device))["loss"].backward()
        with parallel.evaluating():
            results.append((parallel.model.embedding.grad.cpu(), beam_search(parallel, source.to(device), 4, 1, 2, 50)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_the_trial_keeps_under_the_cap_on_memory(tmp_path):
    share = 1e9 / torch.cuda.get_device_properties(0).total_memory
    sections = {"model": MODEL, "train": {"steps": 2, "batch_size": 2048}}
    run = synthetic_run(tmp_path, "capped", 512, compute={"devices": 1, "memory_share": share}, **sections)
    assert 300 < launch(run)[-1]["system/gpu_peak_memory_megabytes"] < 1000
    assert run.attempt(1).ranks()[0].layout.micro_batch_size < 2048


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2)])
def test_a_benchmarks_log_likelihoods_follow_the_cpus(tmp_path, precision, tolerance):
    run = trained(tmp_path, "plain", PLAIN)
    launch(run)
    choices = (" one two", " one three four", " five")
    questions = [Question(n, [("A question " * n, choice) for choice in choices], 0, []) for n in range(8)]
    models = (TrainedModel.from_run(run), TrainedModel.from_run(run, device="cuda", precision=precision))
    plain, fast = (model.answer(Benchmark("b", questions), None).log_likelihoods for model in models)
    assert [own.tolist() for own in fast] == [pytest.approx(own, rel=tolerance) for own in plain]
