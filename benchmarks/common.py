"""What the benchmarks share."""

import gzip
import json
import os
import random
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LMKILN = str(Path(sys.executable).with_name("lmkiln"))
# The benchmarks use some of the tests' servers and made-up data.
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/support/trainer_only")]


def corpus(name):
    path = Path(os.environ.get("LMKILN_CORPORA", "")) / name
    if not path.exists():
        sys.exit(f"Set LMKILN_CORPORA to a folder that holds {name}; docs/benchmarks.md lists the files.")
    return path.resolve()


def documents(name):
    with gzip.open(corpus(name), "rt", encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def pages(name):
    """The corpus in pieces of about 3 kB that end with a paragraph, shuffled."""
    pieces = []
    for text in documents(name):
        start = 0
        while (stop := text.find("\n", start + 2500)) > 0:
            pieces.append(text[start:stop].strip())
            start = stop
    random.Random(0).shuffle(pieces)
    return iter(dict.fromkeys(pieces))


def take(pieces, size):
    taken = []
    while size > 0:
        taken.append(next(pieces))
        size -= len(taken[-1].encode())
    return taken


def disk_bytes(*folders):
    """The size of the files in these folders. A file with several names counts once."""
    stats = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def write_recipe(folder, tree):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.yaml").write_text(json.dumps(tree))
    return folder / "recipe.yaml"


def new_run(folder, tree):
    """A run that is ready to train, made without Prefect."""
    from lmkiln import Recipe
    from lmkiln.storage.workspace import Workspace
    from lmkiln.tasks.data.prepare import prepare
    from lmkiln.tasks.runs.create import create_run
    from lmkiln.tasks.runs.spec import resolve_new

    spec = resolve_new(Recipe.load(write_recipe(folder, tree)), Workspace(folder / "workspace"))
    return create_run(spec, prepare(spec.recipe, spec.workspace).dataset)


def peer_python(name, *installs):
    """A peer's own environment, made on first use by a `pip install` for each list of arguments."""
    home = ROOT / f".venv-{name}"
    if not (home / "installed").exists():
        venv.create(home, with_pip=True)
        for arguments in installs:
            subprocess.run([home / "bin/pip", "install", "--quiet", *arguments], check=True)
        (home / "installed").touch()
    return str(home / "bin/python")


def last_json(command, **options):
    """Run a command whose last line of output is JSON."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    if result.returncode:
        sys.exit(result.stderr[-4000:])
    return json.loads(result.stdout.splitlines()[-1])


def timed(command, **options):
    """The seconds of a whole command by the clock, and its `last_json`."""
    began = time.perf_counter()
    result = last_json(command, **options)
    return time.perf_counter() - began, result


def environment_of(revision, folder):
    """An environment in which `lmkiln` is the code of a git revision, unpacked into `folder`."""
    (folder / "lmkiln").mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder / "lmkiln"], input=archive, check=True)
    return os.environ | {"PYTHONPATH": str(folder)}
