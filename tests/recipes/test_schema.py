import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.tasks import init_recipe

LEAST = "name: x\ndata:\n  sources:\n    - name: a\n      files: a.txt\n"


def load(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    return Recipe.load(tmp_path / "r.yaml", overrides)


def test_a_name_and_a_source_are_enough_and_paths_follow_the_file(tmp_path):
    recipe = load(tmp_path, LEAST)
    assert recipe.locate(recipe.data.sources[0].files[0]) == tmp_path / "a.txt"


def test_scalars_mean_what_people_mean(tmp_path):
    text = LEAST.replace("name: x", "name: 007") + "      language: no\n      eos: no\n      max_documents: 400k\n"
    recipe = load(tmp_path, text + "train: {tokens: 2.5B, optimizer: {lr: 3e-4}}\neval:\n")
    source = recipe.data.sources[0]
    assert (recipe.name, source.language.keep, source.eos, source.max_documents) == ("007", ["no"], False, 400_000)
    assert (recipe.train.tokens, recipe.train.optimizer.lr) == (2_500_000_000, 3e-4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert load(tmp_path, LEAST.replace("\n", "\r\n"), encoding=encoding) == load(tmp_path, LEAST)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("trian: {steps: 3}", "trian: unknown key; did you mean `train`"),
        ("train: {optimizer: {lrr: 3}}", "train.optimizer.lrr: unknown key; did you mean `lr`"),
        ("train: {steps: 1.5}", "train.steps: should be a whole number"),
        ("train: {steps: 0}", "train.steps: should be greater"),
        ("train: {steps: 5, epochs: 2}", "only one of `steps` and `epochs`"),
        ("train: {optimizer: {lr: nan}}", "train.optimizer.lr: "),
        ("compute: {devices: many}", "compute.devices: should be a whole number.*or should be 'auto'"),
        ("model: {width: 100, heads: 3}", "model: `width`"),
        ("name: y", "line 6.*`name` stands twice"),
        ("model: [", "not valid YAML"),
        ("    - {name: a, files: b.txt}", "two sources are called 'a'"),
        ("    - {name: b, files: b.txt, weight: 1}", "'a' has none"),
        ("    - {name: b}", r"data.sources.1: give either `files` or `hub`"),
        ("      encoding: klingon", "data.sources.0.encoding"),
    ],
)
def test_a_fault_is_named(tmp_path, more, said):
    with pytest.raises(InputError, match=said):
        load(tmp_path, LEAST + more)


def test_a_secret_in_a_url_is_refused_without_being_repeated(tmp_path):
    with pytest.raises(InputError, match="secret") as raised:
        load(tmp_path, LEAST.replace("a.txt", "https://me:hunter2@example.org/a.txt"))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("name", ["../x", ".x", "a/b", ""])
def test_a_name_cannot_leave_the_runs_folder(tmp_path, name):
    with pytest.raises(InputError, match="name"):
        load(tmp_path, LEAST, f"name={name}")


def test_overrides(tmp_path):
    overrides = ["train.steps=1k", "data.sources.a.language=[en, no]", "data.sources.0.text=a: #b", "train.clip=null"]
    recipe = load(tmp_path, LEAST + "train: {epochs: 2}", *overrides)
    assert (recipe.train.steps, recipe.train.epochs, recipe.train.clip) == (1000, None, None)
    assert (recipe.data.sources[0].language.keep, recipe.data.sources[0].text) == (["en", "no"], "a: #b")
    for wrong in ("steps", "data.sources.b.text=x", "name.x=1"):
        with pytest.raises(InputError, match="--set"):
            load(tmp_path, LEAST, wrong)


def test_values_are_set_as_they_are_and_validated(tmp_path):
    recipe = load(tmp_path, LEAST + "train: {epochs: 2}")
    source = recipe.data.sources[0].replace(name="b.c", text="[x")
    changed = recipe.with_values({"name": "null", "train.steps": 5, "data.sources": [source]})
    assert (changed.name, changed.train.written(), changed.folder) == ("null", {"steps": 5}, tmp_path)
    assert changed.data.sources[0].written() == {"name": "b.c", "files": ["a.txt"], "text": "[x"}
    with pytest.raises(InputError, match="must be a multiple"):
        recipe.with_values({"model.heads": 3})


@pytest.mark.parametrize("name", init_recipe.bundled_names())
def test_bundled_recipes_are_valid(tmp_path, name):
    assert load(tmp_path, init_recipe.bundled(name)).name == name
