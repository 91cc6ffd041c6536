"""The model card, and exports on another machine."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
import yaml

import lmkiln
from lmkiln.errors import InputError
from lmkiln.tasks.export.huggingface import export
from support import dialogues, later_stages, new_run, write_jsonl
from support.bases import write_family
from support.families import PRETRAINED
from support.ways_out import finish, finish_chain, run_the_card

SYSTEM = 'Answer as a "potter".\n```\n\\ {braces} <b>é</b>'
LORA = PRETRAINED | {"lora": {"rank": 4}}


def tuned(folder, systems, **sections):
    rows = [row | {"system": systems[index % len(systems)]} for index, row in enumerate(dialogues(40))]
    sources = [{"name": "chats", "files": str(write_jsonl(folder / "private/chats.jsonl", rows))}]
    return finish(new_run(folder, sources, name="my_model", task="sft", train={"steps": 2}, **sections))


def test_the_card_has_what_was_set_the_scores_and_an_example_that_runs_with_the_shared_system_prompt(tmp_path):
    base = write_family(tmp_path / "my_base", "Qwen 2")
    question = {"question": dialogues(1)[0]["instruction"], "choices": [dialogues(1)[0]["output"], "b"], "answer": 0}
    benchmarks = [{"name": "quiz", "files": str(write_jsonl(tmp_path / "private/quiz.jsonl", [question]))}]
    run = tuned(tmp_path, [SYSTEM], model=LORA | {"path": str(base)}, eval={"benchmarks": benchmarks})
    export(lmkiln.load(run.export_path), tmp_path / "merged", merge=True)
    examples = []
    for folder, summary in (
        (run.export_path, "LoRA adapters of 7,424 parameters"),
        (tmp_path / "merged", "A model of"),
    ):
        card = (folder / "README.md").read_text()
        for said in (summary, "# my_model", "| val/bits_per_byte |", "| model.lora.rank | 4 |", "| chats.jsonl |"):
            assert said in card
        for unsaid in (str(tmp_path), "private", "lora.alpha", "max_bad_share", question["question"][:20]):
            assert unsaid not in card
        assert run_the_card(folder)["turns"][0] == {"role": "system", "content": SYSTEM}
        examples.append(re.search("```python\n(.*?)```", card, re.S)[1].replace("path/to/this/folder", str(folder)))
    subprocess.run([sys.executable, "-c", "import sys; sys.modules['lmkiln'] = None\n" + examples[0]], check=True)


@pytest.mark.parametrize("sections", [{"model": {"context": 240}}, {"model": {"kind": "cognet", "context": 240}}])
def test_a_system_prompt_that_only_some_rows_have_stays_off_the_card(tmp_path, sections):
    run = tuned(tmp_path, [SYSTEM, "Another."], **sections)
    assert "potter" not in (run.export_path / "README.md").read_text()
    assert run_the_card(run.export_path)["printed"].endswith("\n")


def test_a_translators_example_runs(tmp_path):
    run = finish(new_run(tmp_path, task="translation"))
    ours = lmkiln.load(run.export_path).generate("Some text")  # so young a model never stops, and lmkiln cuts it sooner
    assert ours == run_the_card(run.export_path)["printed"][: len(ours)] != ""


def test_a_base_on_the_hub_is_named_with_its_commit_and_an_edited_card_does_no_harm(tmp_path):
    write_family(tmp_path / "base", "Qwen 3")
    model = lmkiln.load(tuned(tmp_path, [None], model=LORA).export_path)
    model.metadata.base = model.metadata.base.model_copy(update={"name": "us/base", "commit": "abc"})
    export(model, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "us/base"
    assert ('base = "us/base"' in card, 'revision="abc"' in card) == (True, True)
    (tmp_path / "out/README.md").write_text("My own words.")
    assert torch.equal(lmkiln.load(tmp_path / "out", base=tmp_path / "base").logits([5, 6]), model.logits([5, 6]))


def test_adapters_of_a_later_stage_bring_their_base_along_and_others_say_what_they_need(tmp_path, caplog):
    home = tmp_path / "home"
    write_family(home / "base", "Qwen 3")
    first, second = finish_chain(home, model=LORA, train={"steps": 2}, then=later_stages(home)[:1])
    model = lmkiln.load(second.name, second.store.root)
    for _ in range(2):  # an export replaces an earlier one, with its base
        export(model, tmp_path / "out")
    export(lmkiln.load(first.export_path), tmp_path / "first")
    assert "the adapters need their base" in caplog.text
    assert "That base is not on the Hub, and the adapters need it" in (tmp_path / "first/README.md").read_text()

    shutil.rmtree(home)
    moved = shutil.move(tmp_path / "out", tmp_path / "elsewhere")
    theirs = run_the_card(moved)["model"](torch.tensor([[5, 6, 7]])).logits[0]
    for logits in (theirs, lmkiln.load(moved).logits([5, 6, 7])):
        torch.testing.assert_close(logits, model.logits([5, 6, 7]), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="need their base"):
        lmkiln.load(tmp_path / "first")


def test_a_system_prompt_of_one_small_file_stays_off_the_card(tmp_path):
    write_jsonl(tmp_path / "chats/a.jsonl", [row | {"system": "Secret."} for row in dialogues(3)])
    write_jsonl(tmp_path / "chats/b.jsonl", dialogues(30, seed=1))
    assert new_run(tmp_path, [{"name": "s", "files": "chats"}], task="sft").manifest.system_prompt is None
