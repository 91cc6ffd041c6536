"""A run on made-up tokens, built and trained with the trainer's dependencies alone.

This folder is on the path by itself, since importing `support` would load the data stage, which a GPU machine may lack.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache

import numpy as np
import pyarrow as pa
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lmkiln import Recipe
from lmkiln.modeling.chat.template import BUILTIN_TEMPLATE
from lmkiln.modeling.data.budget import Budget
from lmkiln.modeling.hf.base_model import fingerprint
from lmkiln.modeling.optim import defaults
from lmkiln.recipes.data import ROLE_TOKENS
from lmkiln.storage.formats import shards, tokenizer
from lmkiln.storage.formats.dataset import Dataset
from lmkiln.storage.formats.export import BaseModelRef
from lmkiln.storage.run.folder import Run
from lmkiln.storage.run.provenance import RunManifest
from lmkiln.storage.workspace import Workspace

DOCUMENT_TOKENS = 100


def write_tokenizer(folder):
    """Bytes, and the special tokens of every task."""
    special = [*tokenizer.SPECIAL_TOKENS.values(), *ROLE_TOKENS]
    symbols = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    tokenizer.save(folder, backend, tokenizer.SPECIAL_TOKENS, BUILTIN_TEMPLATE)


@cache
def made_up_documents(count, vocab_size, task):
    """Documents with Zipf's frequencies. As conversations, their second half is learnt; as pairs, they are copies."""
    tokens = (np.random.default_rng(count).zipf(1.2, (count, DOCUMENT_TOKENS)) % vocab_size).tolist()
    own_columns = {
        "lm": {},
        "sft": {"spans": pa.array([[DOCUMENT_TOKENS // 2, DOCUMENT_TOKENS]] * count, pa.list_(pa.uint32()))},
        "translation": {
            "source": pa.array(tokens, shards.token_list_type(vocab_size)),
            "reference": pa.array(["made up"] * count, pa.large_string()),
        },
    }[task]
    schema = shards.schema(vocab_size, {name: column.type for name, column in own_columns.items()})
    columns = dict.fromkeys(("bytes", "hash", "file", "line"), [1] * count) | {"tokens": tokens} | own_columns
    return pa.table(columns, schema=schema)


def write_split(folder, split, count, vocab_size, task):
    table = made_up_documents(count, vocab_size, task)
    with pa.ipc.new_file(str(folder / f"data/{split}.arrow"), table.schema) as writer:
        writer.write_table(table)
    size = count * DOCUMENT_TOKENS
    return {"shards": [{"path": f"data/{split}.arrow", "documents": count, "tokens": size, "bytes": size}]}


def synthetic_run(folder, name, vocab_size, *, held_out=0, base=None, base_config=None, **sections):
    """A run of any task, with so many documents `held_out`. Unless `eval` asks for them, it has no samples.

    A pretrained model starts from a random Llama with the sizes in `base`. Or it has a `base_config`, and no weights.
    """
    (folder / "data").mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder / "data")
    task = sections.get("task", "lm")
    source = {"files": [], "units": [], "read": 5000 + held_out, "dropped": {}, "examples": {}, "unknown_tokens": 0}
    source["train"] = write_split(folder, "train", 5000, vocab_size, task)
    source["validation"] = write_split(folder, "validation", held_out, vocab_size, task) if held_out else {}
    dataset = Dataset(tokenizer="data", vocab_size=vocab_size, validation_share=0, sources={"made up": source})
    entry = {"name": "made up", "files": "none"} | ({"source": "a", "target": "b"} if task == "translation" else {})
    recipe = Recipe(name=name, data={"sources": [entry]}, **{"eval": {"prompts": []}} | sections)
    recipe = defaults.resolve_auto(recipe.with_values({"model": recipe.model.resolved(vocab_size)}), recipe.train.steps)
    run = Run.at(folder / "runs" / name)
    pinned = RunManifest(steps=recipe.train.steps)
    base_dir = run.init_model_path
    if base and recipe.model.kind == "pretrained":
        import transformers

        torch.manual_seed(0)
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocab_size, **base))
        llama.save_pretrained(base_dir)
    elif base_config:
        base_dir.mkdir(parents=True)
        (base_dir / "config.json").write_text(json.dumps(base_config))
    if base_dir.exists():
        pinned.base = BaseModelRef(name=str(base_dir), commit=None, fingerprint=fingerprint(base_dir))
    run.create(recipe, dataset, [Budget(recipe, dataset, Workspace(run.store)).phase], pinned, folder / "data")
    return run


def launch(run, *, stop_after_first_step=False, abandon_after=None):
    """One attempt, through torchrun as in any run. Returns the lines of the metrics log.

    Once it has logged a step past `abandon_after`, it is killed, which spares the time of a large model's last save.
    """
    attempt = run.new_attempt()
    command = [sys.executable, "-P", "-m", "lmkiln.modeling.agent", run.folder, str(attempt.number)]

    def gets_past(step, interval):
        while agent.poll() is None:
            if any("train/loss" in entry and entry["step"] > step for entry, _ in run.metrics.read()):
                return True
            time.sleep(interval)
        return False

    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as agent:
        if stop_after_first_step and gets_past(0, 0.005):
            os.kill(attempt.ranks()[0].pid, signal.SIGTERM)
        if abandon_after and gets_past(abandon_after, 0.5):
            with suppress(ProcessLookupError):
                os.kill(attempt.ranks()[0].pid, signal.SIGKILL)
            return [entry for entry, _ in run.metrics.read()]
        agent.wait()
        log.seek(0)
        ending = attempt.ending_from_ranks()
        assert ending.cause == ("preempted" if stop_after_first_step else "finished"), (ending, log.read()[-3000:])
    return [entry for entry, _ in run.metrics.read()]
