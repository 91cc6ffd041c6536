"""Tokens a second and peak memory beside the installed peers, on a GPU if there is one: `speed.py [CASE...]`."""

import json
import shutil
import statistics
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
from common import last_json
from synthetic import launch, synthetic_run

from lmkiln.modeling.train.metrics import trace_file

SMALL = {"width": 256, "layers": 4, "heads": 4, "ffn_width": 1024, "context": 256}
SPARSE = SMALL | {"ffn_width": 512, "moe": {"experts": 8, "top_k": 2}}
LARGE = {"width": 1536, "layers": 24, "heads": 24, "ffn_width": 6144, "context": 1024, "tie_embeddings": True}
GERMAN = {"width": 512, "layers": 8, "heads": 8, "ffn_width": 2048, "context": 2048, "tie_embeddings": True}
GERMAN |= {"norm": "layer", "activation": "gelu", "dropout": 0.1}
GERMAN |= {"moe": {"experts": 8, "top_k": 2, "every": 2, "noisy": True, "capacity": 1.25}}
# The shape, the vocabulary, the batch and the steps.
CASES = {
    "cpu": {"8k": (SMALL, 8192, 8, 14), "32k": (SMALL, 32768, 8, 10), "sparse": (SPARSE, 8192, 8, 14)},
    "cuda": {"gpt-1b": (LARGE, 32000, 16, 30), "german-moe": (GERMAN, 128256, 8, 30)},
}
WARM_UP = 3


def ours(shape, vocab_size, batch_size, steps, device, trace=None):
    """With `trace`, a file for it, three more steps are profiled."""
    last_step = steps + 3 * bool(trace)
    with tempfile.TemporaryDirectory() as scratch:
        run = synthetic_run(
            Path(scratch),
            "speed",
            vocab_size,
            model=shape | {"qk_norm": False},
            train={
                "steps": 2 * last_step,
                "batch_size": batch_size,
                "optimizer": {"kind": "adamw", "lr": 3e-4},
            },
            tracking={"log_every": 1 if device == "cpu" else WARM_UP, "profile_step": steps + 1 if trace else None},
            compute={"device": device, "devices": 1, "compile": device == "cuda"},
        )
        lines = [line for line in launch(run, abandon_after=last_step) if WARM_UP < line["step"] <= steps]
        if trace:
            shutil.move(trace_file(run, steps + 1, 0), trace)
    names = {"speed": "speed/tokens_per_second", "mfu": "speed/mfu"}
    memory = lines[-1]["system/gpu_peak_memory_megabytes" if device == "cuda" else "system/peak_memory_megabytes"]
    return {key: statistics.median(line[name] for line in lines) for key, name in names.items()} | {"memory": memory}


def theirs(peer, shape, vocab_size, batch_size, steps, device):
    sizes = {"shape": shape, "vocab_size": vocab_size, "batch_size": batch_size, "steps": steps, "warm_up": WARM_UP}
    arguments = json.dumps({"peer": peer, "device": device, **sizes})
    return last_json([sys.executable, Path(__file__).with_name("speed_peer.py"), arguments])


def main(wanted):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in wanted or CASES[device]:
        case = CASES[device][name]
        peers = ["transformers"] + ["litgpt"] * (device == "cpu" and "moe" not in case[0])
        rounds = {who: [] for who in ["lmkiln", *filter(find_spec, peers)]}
        for _ in range(2 if device == "cpu" else 1):  # in turns, and the better round counts: a machine's speed drifts
            for who, own in rounds.items():
                own.append(ours(*case, device) if who == "lmkiln" else theirs(who, *case, device))
        best = {who: max(own, key=lambda figures: figures["speed"]) for who, own in rounds.items()}
        mine = best.pop("lmkiln")
        print(f"{name}: lmkiln {mine['speed']:,.0f} tokens/s, {mine['mfu']:.0%} of the peak, {mine['memory']:,.0f} MB")
        for peer in peers:
            if own := best.get(peer):
                ratios = f"{mine['speed'] / own['speed']:.2f} times the speed in {mine['memory'] / own['memory']:.2f}"
                print(f"  {peer} {own['speed']:,.0f} tokens/s, {own['memory']:,.0f} MB: {ratios} of the memory")
            else:
                print(f"  {peer} is not installed")


if __name__ == "__main__":
    main(sys.argv[1:])
