"""What a training step allocates, computes, sends and waits for, on simulated H100s. None of it is a speed."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from support import ROOT, needs

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ADAMW = {"kind": "adamw"}
MUON = {"kind": "muon"}


def bundled(name):
    return yaml.safe_load((ROOT / f"recipes/bundled/{name}.yaml").read_text())["model"]


def llama(width, layers, hidden_width, vocab_size):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": hidden_width}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": width // 512}
    return {"model_type": "llama", "vocab_size": vocab_size, "max_position_embeddings": 8192} | sizes | heads


def case(ranks, model, rows, micro_batch_size, optimizer=ADAMW, *, vocab_size=32000, task="lm", base=None, **compute):
    """A step of so many `rows` on each rank."""
    size = {"batch_tokens": 100 * rows * ranks} if task == "translation" else {"batch_size": rows * ranks}
    return {
        "ranks": ranks,
        "vocab_size": vocab_size,
        "task": task,
        "base": base,
        "model": model,
        "train": {"steps": 2, "optimizer": optimizer, **size},
        "compute": {"micro_batch_size": micro_batch_size} | ({"strategy": "fsdp"} if ranks > 1 else {}) | compute,
    }


def small(model, optimizer=ADAMW, **options):
    """The case on one GPU, on 8 and on 64, where it is sharded in a node and replicated across the nodes."""
    return {ranks: case(ranks, model, 4, 2, optimizer, vocab_size=4096, **options) for ranks in (1, 8, 64)}


GPT = {"width": 512, "layers": 2, "heads": 8, "kv_heads": 2, "context": 256}
PRETRAINED = {"kind": "pretrained", "path": "base", "context": 256}
LIKE_GPT_2 = {"activation": "gelu", "norm": "layer", "qk_norm": False}
QWEN_3 = {"model_type": "qwen3", "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
FAMILIES = {
    "dense": small(GPT, MUON),
    "sparse": small(GPT | {"moe": {"experts": 16, "capacity": 1.25, "noisy": True}, "mask_documents": True}, MUON),
    "cognet": small({"kind": "cognet", "context": 256}),
    "sft": small(GPT, MUON, task="sft"),
    "translation": small({"width": 256, "layers": 1, "context": 256}, MUON, task="translation"),
    "pretrained": small(PRETRAINED, base=llama(512, 2, 1024, 4096)),
    "lora": small(PRETRAINED | {"lora": {}}, task="sft", base=llama(512, 2, 1024, 4096)),
}
LARGE = {
    "100M": case(1, {"width": 768, "layers": 12, "context": 1024}, 32, "auto", MUON),
    "german-moe": case(1, bundled("german-moe"), 16, 16, vocab_size=128256, activation_checkpointing=True),
    "gpt-1b": case(8, bundled("gpt-1b"), 16, 8, MUON),
    "cognet-1b": case(8, bundled("cognet-1b"), 4, 4),
    "sparse 7B": case(8, {"width": 2048, "layers": 8, "context": 2048, "moe": {"experts": 16}}, 4, 4),
    "GELU": case(1, {"width": 768, "layers": 12, "context": 1024} | LIKE_GPT_2, 32, 32),
    "Qwen 3": case(1, PRETRAINED | {"context": 2048}, 4, 4, base=llama(1024, 14, 3072, 32000) | QWEN_3),
    "Gemma 2": case(
        1,
        PRETRAINED | {"lora": {}, "context": 2048},
        2,
        2,
        base=llama(2048, 8, 8192, 256000) | {"model_type": "gemma2"},
    ),
    "LoRA 7B": case(1, PRETRAINED | {"lora": {}, "context": 2048}, 2, 2, base=llama(4096, 32, 14336, 32000)),
    "13B": case(
        8,
        {"width": 5120, "layers": 40, "heads": 40, "ffn_width": 14336, "context": 4096},
        *(2, 1),
        activation_checkpointing=True,
    ),
}
HUGE = {"width": 8192, "layers": 56, "heads": 64, "kv_heads": 8, "ffn_width": 30720, "context": 4096}
CASES = {f"{name} on {ranks}": one for name, cases in FAMILIES.items() for ranks, one in cases.items()} | LARGE
CASES["dense in fp32"] = case(1, GPT, 2, 2, vocab_size=4096, precision="fp32")
CASES["50B"] = case(64, HUGE, 1, 1, strategy="auto", activation_checkpointing=True)


def simulate(cases, folder):
    torch_dir = Path(find_spec("torch").origin).parent
    library = folder / "pretend_cuda.so"
    linked = [f"-L{torch_dir}/lib", f"-Wl,-rpath,{torch_dir}/lib", "-lc10", "-ltorch_cpu"]
    compiler = ["g++", "-std=c++20", "-fPIC", "-shared", f"-I{torch_dir}/include", "-o", library]
    subprocess.run([*compiler, HERE / "pretend_cuda.cpp", *linked], check=True)
    paths = filter(None, [str(ROOT / "tests/support/trainer_only"), os.environ.get("PYTHONPATH")])
    output = subprocess.check_output(
        [sys.executable, HERE / "step.py", library],
        input=json.dumps(cases),
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    return {result["name"]: result for result in map(json.loads, output.splitlines())}


# Each case's peak MB, GFLOP, and MB sent. After a change that is meant to move one, put its new value here.
PINNED = {
    "dense on 1": (244.3, 151.93, 0.00),
    "dense on 8": (102.3, 107.64, 158.82),
    "dense on 64": (102.3, 107.64, 169.98),
    "sparse on 1": (1638.5, 1237.69, 0.00),
    "sparse on 8": (612.9, 251.19, 1473.61),
    "sparse on 64": (612.9, 146.50, 1588.70),
    "cognet on 1": (39.8, 2.70, 0.00),
    "cognet on 8": (33.5, 2.70, 5.69),
    "cognet on 64": (33.5, 2.70, 6.10),
    "sft on 1": (208.6, 112.19, 0.00),
    "sft on 8": (70.3, 67.90, 158.82),
    "sft on 64": (70.3, 67.90, 169.98),
    "translation on 1": (49.0, 12.68, 0.00),
    "translation on 8": (22.4, 7.98, 26.65),
    "translation on 64": (22.4, 7.98, 28.58),
    "pretrained on 1": (207.2, 44.02, 0.00),
    "pretrained on 8": (77.5, 44.02, 106.46),
    "pretrained on 64": (77.5, 44.02, 114.04),
    "lora on 1": (37.2, 11.22, 0.00),
    "lora on 8": (29.5, 11.22, 49.45),
    "lora on 64": (29.5, 11.22, 49.67),
    "100M": (27841.4, 33383.17, 0.00),
    "german-moe": (4322.1, 26663.16, 0.00),
    "gpt-1b": (22682.1, 106464.72, 13597.08),
    "cognet-1b": (22235.5, 28563.41, 16165.87),
    "sparse 7B": (33957.8, 53261.89, 46726.89),
    "GELU": (15683.5, 25860.00, 0.00),
    "Qwen 3": (15387.2, 19168.44, 0.00),
    "Gemma 2": (18801.9, 25580.02, 0.00),
    "LoRA 7B": (46299.5, 132712.88, 0.00),
    "13B": (35848.2, 935766.00, 185479.37),
    "dense in fp32": (240.8, 29.53, 0.00),
    "50B": (63988.6, 1691993.78, 402685.74),
}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    needs(shutil.which("g++"), "the simulated GPU needs g++")
    return simulate(CASES, tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("name", CASES)
def test_a_step_takes_what_it_did_and_waits_for_the_host_only_to_log(steps, name):
    step = steps[name]
    assert (step["peak"] / 1e6, step["flops"] / 1e9, step["sent"] / 1e6) == pytest.approx(PINNED[name], rel=0.01)
    assert (step["waits"], step["waits_with_logging"]) == (0, 1)


@pytest.mark.parametrize("name", [*LARGE, "50B"])
def test_plan_foresees_the_peak_and_the_layout(steps, name):
    estimate = steps[name]["estimate"]
    assert estimate["peak_gb"] * 1e9 == pytest.approx(steps[name]["peak"], rel=0.15)
    assert all(estimate[key] == steps[name]["execution"][key] for key in ("strategy", "shards", "micro_batch_size"))


def test_accumulation_keeps_the_gradient_sharded(steps):
    assert (round(steps["13B"]["parameters"] / 1e9, 1), steps["13B"]["peak"] < 40e9) == (13.3, True)


def test_each_of_eight_ranks_does_an_eighth_of_muons_work(steps):
    shapes = [(4608, 1536), (1536, 1536), (12288, 1536), (6144, 1536)]
    all_matrices = 24 * sum(5 * (4 * long * short**2 + 2 * short**3) for long, short in shapes)
    assert steps["gpt-1b"]["optimizer_flops"] == all_matrices / 8


def test_a_50b_model_fits_by_sharding_across_nodes(steps):
    step = steps["50B"]
    assert step["parameters"] > 50e9
    assert (step["execution"]["shards"], step["peak"] < 0.85 * step["execution"]["gpu_bytes"]) == (16, True)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("dense on 1", ["cudnn grouped"]),
        ("dense in fp32", ["cudnn"]),
        ("sparse on 1", ["cudnn mask"]),
        ("sft on 8", ["grouped"]),
        ("translation on 1", ["", "mask"]),
    ],
)
def test_cudnn_is_only_for_fixed_shapes_and_grouped_heads_only_for_kernels_that_take_them(steps, name, calls):
    assert steps[name]["attention"] == calls
