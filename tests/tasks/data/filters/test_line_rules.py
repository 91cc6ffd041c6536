import pytest

from lmkiln.tasks.data.filters import line_rules
from support import read_back, write_jsonl

SENTENCES = [f"This is the sentence with the number {number}, which is long enough." for number in range(5)]
TEXT = "\n".join(SENTENCES)
JUNK = ["Home", "A heading with no full stop", "Please enable JavaScript to go on.", "This site uses cookies, sorry."]


def test_c4_removes_lines_and_counts_them(tmp_path):
    cited = TEXT.replace("enough.", "enough.[12]", 1)
    write_jsonl(tmp_path / "a.jsonl", ["\n".join([*JUNK, cited]), "\n".join(JUNK)])
    made = read_back(tmp_path, "a.jsonl", line_rules="c4")
    assert (made.texts(), made.source.dropped) == ([TEXT], {"c4: too few sentences": 1})
    counts = {"too few words": 1, "no end mark": 1, "a notice": 2}
    assert made.source.edits == {f"lines removed, c4: {fault}": count for fault, count in counts.items()}


def test_beside_fineweb_a_line_needs_no_end_mark():
    assert line_rules.apply("\n".join([*JUNK, TEXT]), ["c4", "fineweb"]).text == f"{JUNK[1]}\n{TEXT}"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (TEXT + "\nLorem ipsum dolor sit amet.", "c4: lorem ipsum"),
        (TEXT + "\nThe set is {1, 2}.", "c4: curly bracket"),
        (TEXT.replace(".", ""), "fineweb: lines without an end mark"),
        (TEXT + "".join(f"\nLine {number}." for number in range(11)), "fineweb: short lines"),
        (f"{TEXT}\n{SENTENCES[0]}", "fineweb: repeated lines"),
        ("\n".join(f"{'long' * 9} {number}." for number in range(9)), "fineweb: a list"),
    ],
)
def test_each_rule_drops_its_case(text, reason):
    rules = [reason.partition(":")[0]]
    assert (line_rules.apply(text, rules).reason, line_rules.apply(TEXT, rules).reason) == (reason, None)
