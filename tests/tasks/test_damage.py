"""Damaged records, a full disk and a read-only workspace: the right result, or the file's name."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from lmkiln.cli.commands.cleanup import format_gc_report
from lmkiln.errors import Damaged, InputError
from lmkiln.recipes.schema import Recipe
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.evaluate.final_model import export_final_model
from lmkiln.tasks.launch.supervisor import settle_last_attempt
from lmkiln.tasks.manage import gc
from lmkiln.tasks.manage.delete import delete_run
from lmkiln.tasks.manage.promote import promote
from lmkiln.tasks.manage.repair import repair_workspace
from lmkiln.tasks.manage.stop import stop_work
from lmkiln.tasks.manage.verify import find_damage
from lmkiln.tasks.runs import status
from lmkiln.tasks.runs.damaged_export import discard_damaged_exports
from lmkiln.tasks.runs.named_model import load
from lmkiln.tasks.runs.resume import require_intact
from support import LMKILN, ROOT, created, frozen, new_run, no_room_beyond, prose, write_jsonl, write_recipe
from support.families import write_base
from support.nights import refresh
from support.training import same_weights, train, weights

DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "deleted": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A model's first run, its champion `tiny-2`, and the declined `tiny-3`."""
    folder = tmp_path_factory.mktemp("nights")
    sections = {"train": {"steps": None, "epochs": 0.1}, "eval": {"every": 999, "max_tokens": 2000, "prompts": []}}
    write_recipe(folder, [{"name": "s", "files": "corpus"}], **sections)
    outcomes = []
    for night, (count, overrides) in enumerate([(300, []), (30, []), (30, ["refresh.lr_share=1e-12"])]):
        write_jsonl(folder / f"corpus/{night}.jsonl", prose(count, night))
        outcomes.append(refresh(folder, *overrides)[1].outcome)
    assert outcomes == ["first", "promoted", "declined"]
    return folder


@pytest.fixture
def home(template, tmp_path):
    return Workspace(shutil.copytree(template, tmp_path / "project") / "workspace")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_verdict_changes_no_champion_and_is_mended(home, damage):
    verdicts = [f"runs/{name}/verdict.json" for name in ("tiny-2", "tiny-3")]
    for key in verdicts:
        DAMAGE[damage](home.store.path(key))
    assert (home.champion("tiny").name, home.run("tiny-3").is_declined()) == ("tiny-2", True)
    assert list(find_damage(home)) == verdicts
    report = repair_workspace(home)
    assert (report.mended, report.lost, find_damage(home)) == (verdicts, [], {})
    assert (home.champion("tiny").name, home.run("tiny-3").is_declined()) == ("tiny-2", True)


def test_a_damaged_promotion_gives_no_champion_until_one_is_promoted(home):
    promote(home.run("tiny"), home)
    DAMAGE["cut"](home.store.path("flows/tiny/promotion.json"))
    with pytest.raises(Damaged, match=r"promotion\.json is damaged. `lmkiln promote`"):
        home.champion("tiny")
    promote(home.run("tiny"), home)
    assert home.champion("tiny").name == "tiny"


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", "recipe.yaml", "dataset.json"])
def test_an_old_run_that_is_damaged_stops_no_other_and_can_be_deleted(home, name, damage):
    DAMAGE[damage](home.store.path(f"runs/tiny/{name}"))
    first, second, _ = status.describe_all(home.all_runs())
    assert (first.state, second.state, second.champion) == ("damaged", "finished", True)
    assert f"runs/tiny/{name} is" in first.message
    assert not any(item.path.startswith("runs/tiny/") for item in gc.collect(home, delete=True).items)
    if damage == "emptied":
        write_jsonl(home.root.parent / "corpus/tonight.jsonl", prose(30, 9))
        assert refresh(home.root.parent)[0].name == "tiny-4"
    delete_run(home.run("tiny"), home, delete=True)
    assert (home.run("tiny").exists(), find_damage(home)) == (False, {})


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_timed_run_whose_length_is_damaged_goes_on_where_it_was(tmp_path, damage):
    run = new_run(tmp_path, train={"steps": None, "minutes": 0.2}, eval={"every": 9999})
    train(run, stop_at=5)
    copy = Workspace(shutil.copytree(run.store.root, tmp_path / "copy")).run("tiny")
    DAMAGE[damage](copy.folder / "length.json")
    for own in (run, copy):
        train(own, stop_at=8)
    assert (copy.total_steps, copy.saved_step()) == (run.total_steps, 8)
    assert same_weights(weights(run), weights(copy))


def flip_last_bit(path):
    """Replace the file, so that its hard links keep their content."""
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("name", ["origin/model.safetensors", "tokenizer/tokenizer.json"])
def test_a_run_does_not_start_from_a_changed_copy_of_its_first_weights_or_its_tokenizer(home, name):
    recipe = home.run("tiny").located_recipe().with_values({"name": "next", "model.init_from": "tiny"})
    run = created(recipe, home)
    flip_last_bit(run.folder / name)
    with pytest.raises(Damaged, match=f"runs/next/{name} is damaged"):
        train(run)
    assert [key for key in find_damage(home) if key.startswith("runs/next")]


def test_adapters_do_not_go_on_with_a_changed_base(tmp_path):
    model = {"kind": "pretrained", "path": str(write_base(tmp_path / "base")), "lora": {"rank": 2}}
    run = new_run(tmp_path, model=model)
    train(run, stop_at=2)
    flip_last_bit(run.fetch_base() / "model.safetensors")
    with pytest.raises(Damaged, match=r"bases/\w+/model.safetensors is damaged"):
        train(run)
    assert list(find_damage(Workspace(run.store))) == [run.manifest.base_folder]


def test_a_damaged_checkpoint_is_named_as_damaged_though_it_could_go_anyway(home):
    flip_last_bit(next(home.run("tiny").folder.glob("checkpoints/*/*.safetensors")))
    assert "rank-00000.safetensors is damaged" in format_gc_report(gc.collect(home, delete=False, verify=True))


def test_an_export_that_was_edited_is_set_aside_but_not_by_a_command_that_is_refused(tmp_path):
    run = new_run(tmp_path)
    train(run)
    export_final_model(run)
    workspace = Workspace(run.store)
    (run.export_path / "config.json").write_text("my own")
    with pytest.raises(InputError, match="another recipe"):
        discard_damaged_exports(Recipe.load(tmp_path / "recipe.yaml", ["train.steps=8"]), workspace)
    assert run.is_finished()

    discard_damaged_exports(Recipe.load(tmp_path / "recipe.yaml"), workspace)
    export_final_model(run)
    assert find_damage(workspace) == {}
    assert [path.read_text() for path in run.folder.glob("damaged-export-*/config.json")] == ["my own"]


def test_a_declined_run_of_format_1_that_lost_its_verdict_is_no_champion(tmp_path):
    workspace = Workspace(frozen.unpack_last(tmp_path) / "folder")
    workspace.store.path("runs/news-3/verdict.json").unlink()
    with pytest.raises(Damaged, match=r"news-3/verdict\.json is missing"):
        workspace.champion("news")
    assert list(find_damage(workspace)) == ["runs/news-3/verdict.json"]


def test_an_export_without_its_manifest_is_not_loaded_as_any_other_model(home):
    run = home.run("tiny-2")
    (run.export_path / "manifest.json").unlink()
    for name in ("tiny@champion", run.export_path):
        with pytest.raises(Damaged, match=r"export/manifest\.json"):
            load(name, home.root)
    assert "`lmkiln run tiny-2` exports it again" in repair_workspace(home).lost[0]


def test_repair_restores_a_file_from_any_whole_copy(home):
    damaged = ["runs/tiny-2/tokenizer/tokenizer.json", "runs/tiny/tokenizer/tokenizer_config.json"]
    flip_last_bit(home.store.path(damaged[0]))
    home.store.path(damaged[1]).unlink()
    report = repair_workspace(home)
    assert (sorted(report.mended), report.lost, find_damage(home)) == (damaged, [], {})


def test_a_run_that_has_lost_its_export_and_has_no_checkpoint_is_damaged(home):
    gc.collect(home, delete=True)
    shutil.rmtree(home.run("tiny").export_path)
    assert find_damage(home) == {"runs/tiny/export": "it is missing"}
    with pytest.raises(Damaged, match="export is missing"):
        require_intact(home.run("tiny"))


def test_a_champion_is_not_deleted_as_its_models_only_run_when_the_others_are_damaged(home):
    delete_run(home.run("tiny-3"), home, delete=True)
    home.store.path("runs/tiny/manifest.json").write_bytes(b"")
    with pytest.raises(InputError, match="it is the champion"):
        delete_run(home.run("tiny-2"), home, delete=True)


def test_old_text_that_is_cleaned_again_keeps_its_place_in_a_refresh(template, tmp_path):
    results = []
    for name in ("whole", "damaged"):
        folder = shutil.copytree(template, tmp_path / name)
        if name == "damaged":
            first = Workspace(folder / "workspace").run("tiny").dataset().sources["s"].units[0].folder
            shutil.rmtree(folder / "workspace" / first)
        write_jsonl(folder / "corpus/3.jsonl", prose(3, 3))
        run, _ = refresh(folder, "refresh.min_new=0")
        results.append(weights(run))
    assert same_weights(*results)


def test_an_attempt_that_lost_its_supervisor_ended_with_its_last_heartbeat(tmp_path):
    run = new_run(tmp_path)
    train(run, stop_at=5)
    attempt = run.last_attempt()
    (rank,) = attempt.ranks()
    settle_last_attempt(run, run.recipe().compute, lambda: None)
    assert (attempt.read().ended, attempt.read().ended_at) == ("preempted", rank.beat)


def test_stop_and_delete_work_on_a_full_disk(tmp_path):
    run = new_run(tmp_path)
    train(run, stop_at=5)
    workspace = Workspace(run.store)
    with no_room_beyond(0):
        stop_work("tiny", workspace)
        assert run.stop_request.read()["reason"]
        gc.collect(workspace, delete=True)
        delete_run(run, workspace, delete=True)
    assert not run.folder.exists()


def test_a_read_only_workspace_can_be_listed_and_shows_who_is_running(home):
    def read_only(*arguments):
        as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []  # root may write anywhere
        return json.loads(subprocess.check_output([*as_user, LMKILN, *arguments, "--json"], cwd=home.root.parent))

    run = new_run(home.root.parent, name="live")
    expected = gc.collect(home, delete=False).model_dump(mode="json")["items"]
    with run.lease.hold():
        subprocess.run(["chmod", "-R", "a-w", home.root], check=True)
        try:
            assert read_only("gc", "--verify")["items"] == expected != []
            assert read_only("status", "live")["state"] == "running"
        finally:
            subprocess.run(["chmod", "-R", "u+w", home.root], check=True)


@pytest.mark.slow
def test_no_command_goes_on_with_a_wrong_result_after_damage_to_any_of_a_sample_of_files(tmp_path, prefect):
    arguments = [sys.executable, ROOT / "benchmarks/damage.py", tmp_path, "--sample=40"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])}
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, "cases: 40" in result.stdout) == (0, True), result.stdout + result.stderr
