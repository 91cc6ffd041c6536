"""Damage each file of a workspace in turn, and see that no command goes on with a wrong result.

PYTHONPATH=tests python benchmarks/damage.py FOLDER [--sample 40] [--skip 0] [--seed 0] [--only PATTERN]

The workspace has a chain with refreshes, a timed run that was stopped, and a sweep. The installed command builds it
in FOLDER, once. Each file is emptied, cut, given a flipped bit, and deleted. Then each command must give its undamaged
result or name the file, and `gc --verify` must name every stored file. The commands are the real ones, but what they
would give to Prefect is trained in their own process, which takes a second and not half a minute.
"""

import argparse
import gzip
import json
import logging
import os
import pickle
import random
import re
import shutil
import sys
import tempfile
import traceback
import zlib
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from lmkiln.cli.main import run_command
from lmkiln.cli.parser import build_parser
from lmkiln.errors import KilnError
from lmkiln.flows import api
from lmkiln.storage import files
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.refresh import night
from lmkiln.tasks.runs.restore import restore_shards
from lmkiln.tasks.runs.resume import require_intact
from lmkiln.tasks.runs.spec import later_stages
from lmkiln.tasks.runs.status import RefreshResult, RunResult
from support import command, finish, new_run, prose, start, wait_for, write_jsonl, write_recipe
from support import later_stages as tuning_stages
from support.nights import PlainWork
from support.training import train

DAMAGES = ("emptied", "cut", "flipped", "deleted")
TIMED_UNTIL = "timed-until"
_NO_RECORD = re.compile(
    r"(?!(cache|runs|studies|flows)/).*"  # the dashboards' files are views
    r"|.*/(\.(?!tracking\.json$)[^/]*|\.locks/.*|logs/.*|[^/]*\.store|chart\.png|memo\.json|[^/]*\.html|stop\.json)"
)
"""Files that hold no stored result: locks, marks, requests, printed output, pictures and remembered hashes."""


def build(project):
    """Fill a folder with recipes, their text, and the workspace that the installed command makes of them."""
    write_jsonl(project / "corpus/first.jsonl", prose(300))
    sources = [{"name": "s", "files": "corpus"}]
    brief = {"eval": {"every": 999, "max_tokens": 2000}, "tracking": {"log_every": 5}}
    write_recipe(project, sources, name="timed", train={"steps": None, "minutes": 2}, **brief).rename(
        project / "timed.yaml"
    )
    write_recipe(project, sources, name="swept", train={"steps": 5}, **brief).rename(project / "swept.yaml")
    brief |= {"train": {"steps": None, "epochs": 0.1}, "checkpoint": {"every": 999}}
    write_recipe(project, sources, then=tuning_stages(project, steps=2)[:1], **brief)
    command(project, "run")
    for number, settings in enumerate([[], ["--set=refresh.lr_share=1e-12"]], 1):  # one is promoted, one declined
        write_jsonl(project / f"corpus/night-{number}.jsonl", prose(30, number))
        command(project, "refresh", *settings)
    command(project, "promote", "tiny-2")
    command(project, "sweep", "swept.yaml", "--over=train.optimizer.lr=0.01,0.02", "--seeds=1")

    timed = Workspace(project / "workspace").run("timed")
    process = start(project, "run", "timed.yaml")
    wait_for(lambda: timed.saved_step() >= 10, 400)
    command(project, "stop", "timed")
    finish(process, 75)
    (project / TIMED_UNTIL).write_text(str(timed.saved_step() + 2))


class _Work(PlainWork):
    """What the `train` flow does, in this process."""

    def train(self, spec):
        self.check(spec)
        if not spec.is_new:
            require_intact(spec.run)
            restore_shards(spec.run, self.workspace)
        if spec.run.name == "timed":
            train(spec.run, stop_at=int(Path(TIMED_UNTIL).read_text()))
        elif spec.is_new or not spec.run.is_trained():
            super().train(spec)
        else:
            export_final_model(spec.run)


def _call_flow_here(name, spec, workspace):
    work = _Work(workspace)
    if name == "pipeline.refresh":
        return RefreshResult.of(list(night.refresh_stages(spec.given, work))).model_dump(mode="json")
    runs = []
    for stage in chain([spec], later_stages(spec)):
        if not stage.run.has_ended():
            work.train(stage)
        runs.append(stage.run)
    return RunResult.of(runs).model_dump(mode="json")


def _weights(status):
    """Return the hash of a run's export or, if it has none, of its last checkpoint."""
    run = Workspace().run(status["name"])
    folder = run.fetch_export() if run.is_finished() else run.checkpoints.fetch(run.saved_step())
    return [files.sha256(path) for path in sorted(folder.glob("*.safetensors"))]


def _trained(result):
    stages = [*result.get("earlier", []), result, *result.get("then", [])]
    return {
        f"{stage['name']}: {stage['step']} of {stage['steps']} steps, champion {stage['champion']}, {_weights(stage)}"
        for stage in stages
    }


def _champions(result):
    return {run["name"] for run in result["runs"] if run["champion"]}


def _garbage(result):
    return {item["path"] for item in result["items"]}


@dataclass(frozen=True)
class Check:
    """A command. Even if it names the damaged file, it must not succeed with a `claim` that it lacks undamaged."""

    arguments: str
    claims: object
    compares_all: bool = False
    """Whether its whole result must be the undamaged one, unless it names the file; and not only its claims."""


CHECKS = [
    Check("status", _champions, compares_all=True),
    Check("gc --verify", lambda _: set()),
    Check("run", _trained),
    Check("run timed", _trained),
    Check("refresh --set=refresh.min_new=0", _trained),
    Check("gc --yes", _garbage),
    Check("delete tiny-3 --yes", lambda _: set()),
    Check("delete tiny-2 --yes", lambda _: {"the champion was deleted"}),
]


@dataclass
class Outcome:
    """What a command did: `result` is None if it failed, and `output` has its messages and its result."""

    result: object = None
    claims: frozenset = frozenset()
    output: str = ""
    crashed: bool = False


def _run_command(check):
    outcome = Outcome()

    class Collect(logging.Handler):
        def emit(self, record):
            outcome.output += record.getMessage() + "\n"

    def show(result, text):
        outcome.result = json.loads(json.dumps(result, default=lambda record: record.model_dump(mode="json")))
        outcome.output += text

    logging.getLogger("lmkiln").handlers = [Collect()]
    logging.getLogger("lmkiln").setLevel(logging.INFO)
    try:
        run_command(build_parser().parse_args(check.arguments.split()), show)
        outcome.claims = frozenset(check.claims(outcome.result))
    except (KilnError, OSError) as error:
        outcome.result = None
        outcome.output += str(error)
    except Exception:
        outcome.crashed = True
        outcome.output += traceback.format_exc()
    return outcome


def in_fork(check):
    """Run a command in a process of its own, which remembers nothing of any other."""
    with tempfile.TemporaryFile() as channel:
        if not (pid := os.fork()):
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                pickle.dump(_run_command(check), channel)
                channel.flush()
            finally:
                os._exit(0)
        _, status = os.waitpid(pid, 0)
        channel.seek(0)
        return Outcome(output=f"it died with status {status}", crashed=True) if status else pickle.load(channel)


def damaged(data, damage, dice):
    """Return a file's content after the damage; None if it is deleted."""
    if damage == "flipped":
        bit = dice.randrange(8 * len(data))
        return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]
    return {"emptied": b"", "cut": data[: dice.randrange(max(1, len(data) - 1))], "deleted": None}[damage]


def outcomes(template, project, name=None, content=None):
    """Return each check's outcome on a fresh copy of the template, in which the named file has this content."""
    results = {}
    for check in CHECKS:
        if check.arguments not in ("gc --verify", "run timed", "delete tiny-2 --yes"):  # these can follow the last
            os.chdir(template)
            shutil.rmtree(project, ignore_errors=True)
            shutil.copytree(template, project)
            os.chdir(project)
            if name:
                (project / "workspace" / name).unlink()
            if content is not None:
                (project / "workspace" / name).write_bytes(content)
        results[check.arguments] = in_fork(check)
    return results


def names(output, name):
    """Whether the output names a file: by its path, or as a folder and what is wrong there."""
    parts = name.split("/")
    splits = (("/".join(parts[:at]), "/".join(parts[at:])) for at in range(2, len(parts)))
    return name in output or any(re.search(rf"{re.escape(a)}\W+{re.escape(b)} is", output) for a, b in splits)


def fault(check, outcome, undamaged, name, is_stored_change):
    """Say what is wrong with a command's outcome, if anything is."""
    is_named = names(outcome.output, name)
    if outcome.crashed:
        return "crashed"
    if check.arguments == "gc --verify" and is_stored_change and not is_named:
        return "did not find it"
    if outcome.result is None:
        return None if is_named or undamaged.result is None else "failed without naming it"
    of_the_file = {claim for claim in outcome.claims if name.startswith(claim)}  # `gc` may delete what is damaged
    new_claims = outcome.claims - undamaged.claims - of_the_file
    if check.arguments.startswith("refresh") and is_named and "/checkpoints/" in name:
        return None  # a champion without its optimizer's state gives other weights
    if check.arguments == "delete tiny-2 --yes" and name.startswith("runs/tiny-2/"):
        return None  # a damaged champion may go
    if new_claims:
        return f"went on with {sorted(new_claims)}"
    if check.compares_all and outcome.result != undamaged.result and not is_named:
        return "gave another result without naming it"
    return None


def _means_the_same(original, content):
    """Whether the damage hit only white space in JSON, or the unused bytes of gzip's header."""
    read = gzip.decompress if original.startswith(b"\x1f\x8b") else json.loads
    try:
        return read(original) == read(content)
    except (ValueError, TypeError, OSError, EOFError, zlib.error):
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="try so many of the cases; by default all")
    parser.add_argument("--skip", type=int, default=0, help="leave out so many first, to go on with an earlier sample")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression that the file's name must have")
    args = parser.parse_args()
    template, project = (args.folder.resolve() / name for name in ("template", "project"))
    if not template.exists():
        build(project)
        write_jsonl(project / "corpus/tonight.jsonl", prose(3, 3))
        project.rename(template)

    api.call_flow = _call_flow_here
    with tempfile.TemporaryDirectory() as scratch:  # to import, before the forks, all that training does
        run = new_run(Path(scratch), train={"steps": 1})
        train(run)
        export_final_model(run)
    undamaged = outcomes(template, project)
    failed = {arguments: own.output for arguments, own in undamaged.items() if own.result is None}
    assert list(failed) == ["delete tiny-2 --yes"], failed

    paths = sorted(path for path in (template / "workspace").rglob("*") if path.is_file())
    paths = {path.relative_to(template / "workspace").as_posix(): path for path in paths}
    cases = [
        (name, damage)
        for name, path in paths.items()
        for damage in (DAMAGES if path.stat().st_size else ["deleted"])
        if re.search(args.only, name)
    ]
    random.Random(args.seed).shuffle(cases)
    cases = cases[args.skip :][: args.sample]
    counts = Counter()
    for name, damage in cases:
        original = paths[name].read_bytes()
        content = damaged(original, damage, random.Random(f"{args.seed} {name}"))
        is_stored_change = not (_NO_RECORD.fullmatch(name) or _means_the_same(original, content))
        results = outcomes(template, project, name, content)
        counts["cases"] += 1
        counts["changes to stored files"] += is_stored_change
        for check in CHECKS:
            outcome = results[check.arguments]
            problem = fault(check, outcome, undamaged[check.arguments], name, is_stored_change)
            counts["faults" if problem else "named" if names(outcome.output, name) else "unaffected"] += 1
            if problem:
                print(f"{name} {damage}: `{check.arguments}` {problem}\n    {outcome.output[-700:]}", flush=True)
        print(f"{counts['cases']}/{len(cases)} {name} {damage}", file=sys.stderr, flush=True)
    print(f"{len(paths)} files; " + ", ".join(f"{name}: {count}" for name, count in counts.items()))
    sys.exit(bool(counts["faults"]))


if __name__ == "__main__":
    main()
