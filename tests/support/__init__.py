"""What the tests share: made-up text, tiny runs, and ways to drive them."""

import errno
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pyarrow as pa
import pytest
import yaml

from lmkiln.recipes.schema import Recipe
from lmkiln.storage.formats.tokenizer import TextTokenizer
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.prepare import prepare
from lmkiln.tasks.runs.create import create_run
from lmkiln.tasks.runs.restore import restore_shards
from lmkiln.tasks.runs.resume import require_same_experiment
from lmkiln.tasks.runs.spec import resolve_new, resolve_stored
from support import preloaded

LMKILN = str(Path(sys.executable).with_name("lmkiln"))
ROOT = Path(__file__).parents[2]

_SLOTS = [
    ["The potter", "A tired sailor", "Her brother", "The old cat", "Our neighbour", "Nobody", "The miller's son"],
    ["carried", "painted", "forgot", "mended", "found", "sold", "washed", "wanted"],
    ["a blue jug", "the heavy door", "three small boats", "his winter coat", "the last apple", "a broken lamp"],
    ["before dawn", "near the river", "without a word", "on market day", "behind the kiln", "in the rain"],
]
FRENCH = "Le potier a porté une cruche bleue jusqu'à la rivière, puis il est rentré chez lui sans dire un mot."


def prose(count, seed=0, sentences=6):
    """Documents that differ from each other, and that a tiny model can learn."""
    dice = random.Random(seed)
    return [" ".join(" ".join(map(dice.choice, _SLOTS)) + "." for _ in range(sentences)) for _ in range(count)]


def dialogues(count, seed=0):
    """Questions with answers of very different lengths."""
    dice = random.Random(seed)
    return [
        {"instruction": f"What about {question}", "output": prose(1, dice.random(), dice.choice([1, 1, 2, 3]))[0]}
        for question in prose(count, seed, 1)
    ]


def preferences(count, seed=0):
    """The rejected answer is another, in capitals."""
    others = dialogues(count, seed + 1)
    return [
        {"instruction": row["instruction"], "chosen": row["output"], "rejected": other["output"][:40].upper()}
        for row, other in zip(dialogues(count, seed), others, strict=True)
    ]


def pairs(count, seed=0):
    """The translation says the same in capitals, with some words left out."""
    dice = random.Random(seed)
    texts = [" ".join(text.split()[: dice.randint(3, 12)]) for text in prose(count, seed, 1)]
    return [{"from": text, "to": " ".join(word.upper() for word in text.split() if len(word) > 2)} for text in texts]


def quiz(count, seed=0):
    """Questions of every shape, whose choices often begin alike."""
    dice = random.Random(seed)
    rows = []
    for number, text in enumerate(prose(count, seed + 100, 1)):
        words = text.split()
        cut = dice.randint(1, len(words) - 2)
        context = " ".join(words[:cut])
        choices = [" ".join(words[cut:]), " ".join(words[cut:-1]), " ".join(words[::-1][:3]), words[0]]
        shapes = [
            {"context": context, "choices": choices, "answer": 0},
            {"question": context, "choices": choices[::-1][1:], "answer": 2},
            {"context": f"{context}\n", "continuation": words[cut]},
            {"sentence_good": text, "sentence_bad": f"{context} {choices[2]}"},
        ]
        rows.append(shapes[number % len(shapes)])
    return rows


ROWS = {"lm": prose, "sft": dialogues, "dpo": preferences, "translation": pairs}
COLUMNS = {"lm": {}, "sft": {}, "dpo": {}, "translation": {"source": "from", "target": "to"}}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return path


def write_recipe(folder, sources=None, **sections):
    """A recipe that trains in a second. Each section given is laid over its tiny default."""
    task, kind = sections.get("task", "lm"), sections.get("model", {}).get("kind", "gpt")
    if sources is None:
        sources = [
            {"name": "prose", "files": write_jsonl(folder / "prose.jsonl", ROWS[task](120)).name, **COLUMNS[task]}
        ]
    tree = {
        "name": "tiny",
        "data": {"sources": sources, "validation": 0.1},
        "tokenizer": {"vocab_size": 300},
        "model": {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_width": 48, "context": 16},
        "train": {"steps": 20, "batch_size": 8},
        "eval": {"every": 10, "max_tokens": 600, "sampling": {"max_new_tokens": 4}},
        "checkpoint": {"every": 5},
        "tracking": {"log_every": 1},
        "compute": {"threads": 1, "device": "cpu"},
    }
    if kind != "gpt":
        tree["model"] = {}
    if kind == "pretrained":
        tree["tokenizer"] = {}
    if task == "translation":
        tree |= {
            "model": {"width": 32, "layers": 2, "ffn_width": 48, "dropout": 0},
            "train": {"steps": 20, "batch_tokens": 400},
        }
    tree["model"]["context"] = {"lm": 16, "sft": 160, "dpo": 240, "translation": 80}[task]
    for key, value in sections.items():
        tree[key] = tree.get(key, {}) | value if isinstance(value, dict) else value
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    return folder / "recipe.yaml"


def later_stages(folder, steps=4):
    """A `then` of instruction tuning and DPO."""
    stages = [("chat", "sft", "chats.jsonl"), ("polite", "dpo", "preferences.jsonl")]
    return [
        {
            "name": name,
            "task": task,
            "data": {"sources": [{"name": name, "files": write_jsonl(folder / file, ROWS[task](120)).name}]},
            "model": {"context": 240},
            "train": {"steps": steps, "batch_size": 4},
        }
        for name, task, file in stages
    ]


class Prepared:
    """The data stage run as plain functions, in `folder/workspace`."""

    def __init__(self, folder, sources=None, *, dry=False, **sections):
        self.recipe = Recipe.load(write_recipe(folder, sources, **sections))
        self.workspace = Workspace(folder / "workspace")
        self.spec = resolve_new(self.recipe, self.workspace)
        completed = self.spec.recipe
        result = prepare(completed, self.workspace, None) if dry else prepare(completed, self.workspace)
        self.stages, self.dataset = result.stages, result.dataset

    @property
    def source(self):
        return next(iter(self.dataset.sources.values()))

    @property
    def tokenizer(self):
        return TextTokenizer(self.workspace.root / self.dataset.tokenizer)

    def rows(self, side="train", source=None):
        sources = [self.dataset.sources[source]] if source else self.dataset.sources.values()
        paths = [self.workspace.root / shard.path for own in sources for shard in getattr(own, side).shards]
        return [row for path in paths for row in pa.ipc.open_file(path).read_all().to_pylist()]

    def texts(self, side="train", source=None):
        tokenizer = self.tokenizer
        return [tokenizer.decode([t for t in row["tokens"] if t != tokenizer.eos]) for row in self.rows(side, source)]

    def work(self):
        """The reason for each job that was not cached."""
        return {(s.stage, s.name): s.reason for s in self.stages if not s.cached}


@contextmanager
def first_rules():
    """New data is prepared as it was before `rules_version` 2."""
    with mock.patch("lmkiln.tasks.data.prepare.RULES_VERSION", 1):
        yield


def assert_restores_from_its_files(run):
    paths = [run.store.path(shard.path) for shard in run.dataset().shards()]
    before = [path.read_bytes() for path in paths]
    shutil.rmtree(run.store.path("cache"))
    restore_shards(run, Workspace(run.store.root))
    assert [path.read_bytes() for path in paths] == before


def read_back(folder, name, **source):
    """One file through the data stage, with nothing held out or deduplicated."""
    return Prepared(folder, [{"name": "s", "files": name, **source}], data={"validation": 0, "dedup": "none"})


def new_run(folder, sources=None, **sections):
    prepared = Prepared(folder, sources, **sections)
    return create_run(prepared.spec, prepared.dataset)


def created(recipe, workspace):
    """Prepare a recipe's data and create its run, as plain functions."""
    spec = resolve_new(recipe, workspace)
    return create_run(spec, prepare(spec.recipe, workspace).dataset)


def resumed(run, recipe):
    """The recipe that a resume would train with, or the error that refuses it."""
    require_same_experiment(run, recipe)
    return resolve_stored(run, recipe).recipe


def change(run, *overrides):
    run.write_recipe(run.recipe().with_overrides(overrides))


def journal(run, name):
    """Each step's first value."""
    return {entry["step"]: entry[name] for entry, _ in reversed(list(run.metrics.read())) if name in entry}


@contextmanager
def no_room_beyond(size):
    """For this process, the disk is full once a file has this many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def failing(owner, name, times):
    """The next calls of a function meet a stale NFS handle. Leaving the block waits until all of them have."""
    real = getattr(owner, name)
    errors = [OSError(errno.ESTALE, os.strerror(errno.ESTALE))] * times

    def flaky(*arguments, **options):
        if errors:
            raise errors.pop()
        return real(*arguments, **options)

    with mock.patch.object(owner, name, flaky):
        yield
        wait_for(lambda: not errors, 30)


def sabotage(folder, code):
    """Return the environment in which each rank and job, and no other process, first runs this code."""
    folder.mkdir(parents=True, exist_ok=True)
    guard = (ROOT / "tests/support/site/sitecustomize.py").read_text()  # which this one hides
    guard += 'import os, sys\nif "lmkiln.modeling.rank" in sys.orig_argv:\n'
    (folder / "sitecustomize.py").write_text(guard + textwrap.indent(textwrap.dedent(code), "    "))
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


def wait_for(condition, seconds=120, every=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return found


def ranks_in_training(run, attempt, steps=5, seconds=180):
    """Wait until that attempt has made some steps, and return its ranks."""

    def ready():
        ranks = run.attempt(attempt).ranks()
        return ranks and all(rank.layout and rank.step >= rank.resumed_from + steps for rank in ranks) and ranks

    return wait_for(ready, seconds, every=0.05)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start(folder, *arguments, env=None):
    """The installed command, in a process group of its own."""
    return subprocess.Popen(
        [LMKILN, *map(str, arguments)],
        cwd=folder,
        env=os.environ | (env or {}),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def finish(process, status=0):
    out, err = process.communicate(timeout=500)
    assert process.returncode == status, err
    return subprocess.CompletedProcess(process.args, status, out, err)


def command(folder, *arguments, status=0, env=None):
    """Run a command to its end: in a preloaded process if its environment allows that, and else as installed."""
    result = preloaded.run(folder, list(map(str, arguments)), os.environ | (env or {}))
    if result is None:
        return finish(start(folder, *arguments, env=env), status)
    assert result.returncode == status, result.stderr
    return result


def command_json(folder, *arguments, **options):
    return json.loads(command(folder, *arguments, "--json", **options).stdout)


def needs(present, reason):
    """Skip without it; in CI, which installs everything, fail."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def corpus(name):
    path = Path(os.environ.get("LMKILN_CORPORA", "")) / name
    needs(path.exists(), f"LMKILN_CORPORA does not name a folder with {name}")
    return path
