"""Recipes, overrides and conditions that are made to take all time or memory, and mutations of valid ones."""

import random
from contextlib import suppress
from pathlib import Path

import pytest

from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.recipes import syntax
from lmkiln.recipes.conditions import Condition
from lmkiln.tasks.data.read.dataset_folders import Card
from support import command

LEAST = "name: x\ndata: {sources: [{name: a, files: a.txt}]}\n"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


def load(folder, text, *overrides):
    (folder / "recipe.yaml").write_bytes(text.encode(errors="surrogateescape"))
    return Recipe.load(folder / "recipe.yaml", overrides)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (ALIASES, "aliases repeat more than the limit of 50,000 values"),
        (MERGES, "aliases repeat more than the limit"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 600}]", "5,000,000 characters"),
        ("train: &a {optimizer: *a}", r"the alias \*a stands inside what it repeats"),
        ("train: &a {<<: *a}", "stands inside"),
        (f"seed: {'[' * 2000}", "the limit is 50 levels"),
        (f"seed: {'9' * 5000}", "more than the limit of 100 digits"),
        ("seed: 99e99", "more than the limit of 100 digits"),
        ("seed: !!int a", "this is no int"),
        ("seed: !!set {a}", "not valid YAML"),
        ("? [a]\n: b", "not valid YAML"),
        ('seed: "\\UFFFFFFFF"', "not valid YAML"),
        ('"\\ud800": 1', "is not UTF-8 text"),
        ('then: [{name: b, data: {"\\ud800": 1}}]', "is not UTF-8 text"),
    ],
    ids=lambda text: text[:24],
)
def test_a_recipe_past_a_limit_is_refused(tmp_path, more, said):
    with pytest.raises(InputError, match=said):
        load(tmp_path, LEAST + more)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("train={a: &a [*a]}", "stands inside"),
        (f"{'train.' * 2000}a=1", "the limit is 50 levels"),
        ("t\udce1in.steps=1", "is not UTF-8 text"),
        ("data.sources.a.files=caf\udce9.txt", "caf` is not UTF-8 text"),
        (f"data.sources.a.where=n > {'9' * 400}", "more than the limit of 100 digits"),
        ("data.sources.a.where=n in [1, 1e400]", "more than the limit of 100 digits"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_an_override_past_a_limit_is_refused(tmp_path, override, said):
    with pytest.raises(InputError, match=said):
        load(tmp_path, LEAST, override)


def test_the_command_says_the_limit_and_exits_with_2(tmp_path):
    (tmp_path / "recipe.yaml").write_text(LEAST + ALIASES)
    assert "more than the limit of 50,000 values" in command(tmp_path, "plan", status=2).stderr


def test_a_datasets_card_has_the_same_limits():
    with pytest.raises(InputError, match=r"the header of README\.md, line \d+: its aliases repeat"):
        Card(f"---\n{ALIASES}configs: *a12\n---\n", "train")


def test_setting_a_key_under_one_alias_leaves_the_other(tmp_path):
    sources = "[{name: a, files: a, language: &l {keep: en}}, {name: b, files: b, language: *l}]"
    recipe = load(tmp_path, f"name: x\ndata: {{sources: {sources}}}", "data.sources.b.language.keep=de")
    assert [source.language.keep for source in recipe.data.sources] == [["en"], ["de"]]


def test_a_cell_may_have_any_number_of_digits():
    condition = Condition.parse("n > 0.5")
    assert all(map(condition.holds, [10**400, "9" * 400, "9" * 100_000]))


def test_a_mutated_recipe_is_refused_or_survives_being_stored(tmp_path):
    rng = random.Random(0)
    texts = [path.read_text() for path in sorted((Path(syntax.__file__).parent / "bundled").glob("*.yaml"))]
    words = ["&a ", "*a", "<<: ", "!!float ", "[", "}", '"', "\n", ": ", "9" * 120, "null", "\udce1", "\0", "-", ""]
    accepted = 0
    for _ in range(200):
        text = rng.choice(texts)
        place = rng.randrange(len(text))
        with suppress(InputError):
            recipe = load(tmp_path, text[:place] + rng.choice(words) + text[place + rng.randrange(5) :])
            assert load(tmp_path, syntax.dump(recipe.written())).written() == recipe.written()
            accepted += 1
    assert 20 < accepted < 180
