"""Each family of bases, tuned in each way, answers alike in lmkiln, from its card, from the registry and in llama.cpp.

The cases are a Latin square, so each pair of a family, a method and a task is there. The manual's table shows them.
"""

import json

import pytest
import torch

import lmkiln
from lmkiln import Recipe
from lmkiln.modeling.inference import read_prompt
from lmkiln.modeling.models.pretrained import PLAIN_HEADS
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.export.fidelity import ODD_TEXT
from lmkiln.tasks.runs.plan import plan
from support import ROOT, created, prose, write_jsonl, write_recipe
from support.bases import BASES, POSITIONS, write_family
from support.families import PRETRAINED
from support.llama_cpp import gguf_file, llama_server
from support.ways_out import finish, registered, run_the_card

METHODS = {"in full": {}, "LoRA": {"lora": {}}, "QLoRA": {"lora": {}, "quantize": "nf4"}}
TASKS = ("lm", "sft", "dpo")
CASES = {
    (family, method): TASKS[(row + column) % len(TASKS)]
    for row, family in enumerate(BASES)
    for column, method in enumerate(METHODS)
}
SYSTEM = "Be brief."
QUESTIONS = prose(40, sentences=1)
ENDING = "a broken lamp."
MAX_NEW_TOKENS = 40


def rows(task):
    """The ending is always the same, so that even a tiny model is soon sure of it, and learns to stop."""
    if task == "lm":
        return [f"{question} So: {ENDING}" for question in QUESTIONS]
    chats = [{"system": SYSTEM, "prompt": question, "chosen": ENDING} for question in QUESTIONS]
    return chats if task == "sft" else [row | {"rejected": "Nobody"} for row in chats]


def trained(folder, family, method, task):
    write_family(folder / "base", family)
    sources = [{"name": "s", "files": write_jsonl(folder / "rows.jsonl", rows(task)).name}]
    settings = {"steps": 70, "batch_size": 4, "optimizer": {"lr": 5e-3}} | ({"sft_weight": 3} if task == "dpo" else {})
    quiet = {"eval": {"every": 999}, "checkpoint": {"every": 999}, "tracking": {"log_every": 50}}
    model = PRETRAINED | METHODS[method] | {"context": 64 if task == "lm" else 160}
    recipe = Recipe.load(write_recipe(folder, sources, task=task, model=model, train=settings, **quiet))
    workspace = Workspace(folder / "workspace")
    assert plan(recipe, workspace).problems == []
    return finish(created(recipe, workspace))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "method"), CASES)
def test_every_way_out_gives_lmkilns_ids_and_replies_and_stops_where_it_does(tmp_path, family, method):
    task = CASES[family, method]
    run = trained(tmp_path, family, method, task)
    model = lmkiln.load("tiny", run.store.root, checkpoint="latest")
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTIONS[0]}]
    prompt = f"{QUESTIONS[0]} So:" if task == "lm" else turns
    greedy = {"temperature": 0.0, "max_new_tokens": MAX_NEW_TOKENS}
    (ours,) = model.respond([prompt], None, greedy)
    assert (ours.has_stopped, len(ours.ids) > 0) == (True, True)
    sureness = model.logits(ours.prompt_ids)[-1].log_softmax(-1).max().item()
    base_settings = json.loads((tmp_path / "base/generation_config.json").read_text())

    card = run_the_card(run.fetch_export())
    tokenizer, theirs = card["tokenizer"], card["model"]
    if task == "lm":
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        assert card["turns"][0] == turns[0]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    *output, last = theirs.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)[0].tolist()
    assert (output, last in model.interface.stop_ids) == ([*ours.prompt_ids, *ours.ids], True)
    assert set(torch.tensor(base_settings["eos_token_id"]).flatten().tolist()) <= set(model.interface.stop_ids)
    assert BASES[family].sampling.items() <= theirs.generation_config.to_dict().items()
    assert (tokenizer.padding_side, tokenizer.model_max_length) == ("left", POSITIONS)
    if BASES[family].template:
        assert tokenizer.chat_template == BASES[family].template

    served = registered(run)
    assert served.predict([prompt], params=greedy) == [ours.text]
    assert served.predict([prompt]) == [model.generate(prompt)]
    if task != "lm":
        completion = served.predict({"messages": turns}, params=greedy)
        assert completion["choices"][0]["finish_reason"] == "stop"
        assert completion["usage"]["total_tokens"] == len(output)

    path = gguf_file(lmkiln.load("tiny", run.store.root), tmp_path / "gguf")
    assert "In llama.cpp, the difference" in (tmp_path / "gguf/README.md").read_text()
    with llama_server(path) as post:
        text = prompt if task == "lm" else post("/apply-template", messages=turns)["prompt"]
        assert post("/tokenize", content=text, add_special=True)["tokens"] == list(ours.prompt_ids)
        odd_text = text.replace(QUESTIONS[0], ODD_TEXT)
        odd_prompt = odd_text if task == "lm" else read_prompt([turns[0], turns[1] | {"content": ODD_TEXT}], None)
        odd_ids = model.objective.encode_prompt(odd_prompt)
        assert post("/tokenize", content=odd_text, add_special=True)["tokens"] == odd_ids != list(ours.prompt_ids)
        reply = post("/completion", prompt=text, n_predict=MAX_NEW_TOKENS, temperature=0, return_tokens=True, n_probs=1)
        assert reply["completion_probabilities"][0]["logprob"] == pytest.approx(sureness, abs=0.01)
        assert (reply["tokens"], reply["stop_type"]) == ([*ours.ids, last], "eos")
        for key in BASES[family].sampling.keys() & {"top_k", "top_p"}:
            assert reply["generation_settings"][key] == pytest.approx(BASES[family].sampling[key])


def test_the_manuals_table_shows_these_cases():
    lines = [f"| family | tokenizer | {' | '.join(METHODS)} |", "|---" * (2 + len(METHODS)) + "|"]
    for name, family in BASES.items():
        assert family.model_type in PLAIN_HEADS  # the manual says that no full logits are built
        tokenizer = "SentencePiece" if family.is_sentencepiece else "byte-level BPE"
        lines.append(f"| {name} | {tokenizer} | {' | '.join(f'`{CASES[name, method]}`' for method in METHODS)} |")
    table = "\n".join(lines)
    assert table in (ROOT / "docs/exports.md").read_text(), f"put this in docs/exports.md:\n{table}"
