"""How much of a short DPO run each way out keeps: `ways_out.py [STEPS] [PAIRS]` prints JSON.

The measure is the gain over the base in the margin of held-out pairs: the chosen reply's log-probability less the
rejected one's. Each model is loaded as its user would load it, and the GGUF files by llama.cpp with its defaults.
"""

import gzip
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from assistant import BASE, write_pairs
from common import LMKILN, corpus, timed, write_recipe

import lmkiln
from lmkiln.storage.workspace import Workspace
from support.llama_cpp import llama_server
from support.ways_out import registered, run_the_card

TRAINING_PAIRS = 400


def replies(rows):
    """Return each pair's two sides, as the prompt's ids and the reply's, with its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    sides = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        for side in ("chosen", "rejected"):
            sides.append((prompt, [*tokenizer(row[side][0]["content"]).input_ids, tokenizer.eos_token_id]))
    return sides


@torch.no_grad()
def from_logits(logits_of, prompt, reply):
    log_probs = logits_of(prompt + reply[:-1])[len(prompt) - 1 :].log_softmax(-1)
    return log_probs.gather(1, torch.tensor(reply)[:, None]).sum().item()


def of_transformers(model):
    return partial(from_logits, lambda ids: model(torch.tensor([ids])).logits[0])


def from_llama_cpp(post, prompt, reply):
    """The server scores only the next token, and tells only the likeliest ones, so it is asked token by token."""
    total = 0
    for length, token in enumerate(reply):
        for count in (200, 50_000):
            answer = post("/completion", prompt=prompt + reply[:length], n_predict=1, n_probs=count, temperature=0)
            found = {own["id"]: own["logprob"] for own in answer["completion_probabilities"][0]["top_logprobs"]}
            if token in found:
                break
        total += found[token]
    return total


def measure(folder, steps=12, pairs=40):
    rows = map(json.loads, gzip.decompress(corpus("preferences.jsonl.gz").read_bytes()).splitlines())
    rows = [row for row in rows if row["chosen"].strip() != row["rejected"].strip()]
    random.Random(0).shuffle(rows)
    write_pairs(folder / "pairs.jsonl", rows[:TRAINING_PAIRS])
    write_pairs(folder / "held-out.jsonl", rows[-int(pairs) :])
    sides = replies(map(json.loads, (folder / "held-out.jsonl").read_text().splitlines()))
    data = {"sources": [{"name": "pairs", "files": "pairs.jsonl"}]}
    recipe = {"name": "polite", "task": "dpo", "data": data, "train": {"steps": int(steps)}}
    recipe["model"] = {"kind": "pretrained", "path": BASE, "lora": {}}
    recipe["then"] = [{"name": "next", "task": "sft", "data": data, "train": {"steps": 1}}]
    write_recipe(folder, recipe)
    timed([LMKILN, "run", "--json"], cwd=folder)
    workspace = Workspace(folder / "workspace")
    run = workspace.run("polite")

    def margin(log_prob):
        scores = [log_prob(*side) for side in sides]
        return (sum(scores[::2]) - sum(scores[1::2])) / int(pairs)

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype="float32")
    start = margin(of_transformers(load(BASE)))
    trained = lmkiln.load("polite", workspace.root, checkpoint=run.as_parent().step)
    gain = margin(partial(from_logits, trained.logits)) - start
    served = registered(run).unwrap_python_model()._server._model
    ways = {
        "the export, as its card says": of_transformers(run_the_card(run.export_path)["model"]),
        "the registered model": partial(from_logits, served.logits),
        "the next stage's start": of_transformers(load(workspace.run("polite.next").fetch_init_model())),
    }
    result = {name: {"kept": (margin(log_prob) - start) / gain} for name, log_prob in ways.items()}
    for flags in ("--merge", "--merge --dtype bf16", "--format gguf", "--format gguf --dtype fp16"):
        seconds, written = timed([LMKILN, "export", "polite", flags.strip("-"), *flags.split(), "--json"], cwd=folder)
        if "gguf" in flags:
            with llama_server(Path(written["files"][0]), options=["--ctx-size", "1024"]) as post:
                found = margin(partial(from_llama_cpp, post))
        else:
            found = margin(of_transformers(run_the_card(Path(written["export"]))["model"]))
        check = written["check"]
        result[flags] = {"kept": (found - start) / gain, "its card": check["kept"], "dtype": check["dtype"]}
        result[flags]["seconds"] = seconds
    return {"gain in nats": gain, **result}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(Path(scratch), *sys.argv[1:])))
