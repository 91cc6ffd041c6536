import json
import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from lmkiln.errors import InputError
from lmkiln.tasks.data import pack
from lmkiln.tasks.data.task_formats.batch_encoder import BatchEncoder
from support import Prepared, needs, prose, read_back, write_jsonl

ODD = [
    "def f():\n\n\n\treturn  1 \r\n",
    "x² ½ ﬁ",
    "مَرْحَبًا بالعالم",
    "🫨 and \U000e0fff",
    "It ends with <eos>, or <pad><bos><unk>.",
]
WHOLE = {"validation": 0, "dedup": "none"}


def with_tokenizer(folder, texts, **tokenizer):
    source = {"name": "s", "files": write_jsonl(folder / "a.jsonl", texts).name}
    return Prepared(folder, [source], data=WHOLE, tokenizer=tokenizer)


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_text_comes_back_exactly_and_special_tokens_in_it_stay_text(tmp_path, kind):
    prepared = with_tokenizer(tmp_path, ODD * 20, kind=kind, vocab_size=400)
    assert prepared.texts() == ODD * 20
    assert all([t for t in row["tokens"] if t < 4] == [prepared.tokenizer.eos] for row in prepared.rows())


def test_bpe_gives_back_text_that_it_never_saw(tmp_path):
    tokenizer = Prepared(tmp_path).tokenizer
    assert [tokenizer.decode(tokenizer.encode(text)) for text in ODD] == ODD


def test_the_character_tokenizer_reports_its_unknown_share(tmp_path):
    source = with_tokenizer(tmp_path, ["aaaabbbcd"], kind="char", vocab_size=8).source
    assert (source.unknown_tokens, source.unknown_share) == (2, 0.2)


def with_unk_as(folder, role):
    """Prepare two documents, under a tokenizer whose `unk` is the token of another role."""
    engine = Tokenizer(models.WordLevel({"<eos>": 0, "<bos>": 1, "<pad>": 2, "jug": 3}, unk_token=f"<{role}>"))
    (folder / "base").mkdir(exist_ok=True)
    engine.save(str(folder / "base/tokenizer.json"))
    (folder / "base/tokenizer_config.json").write_text(json.dumps({"unk_token": f"<{role}>"}))
    source = {"name": "s", "files": write_jsonl(folder / "a.jsonl", ["jug", "jug"]).name}
    return Prepared(folder, [source], data=WHOLE | {"bos": True}, tokenizer={"kind": "pretrained", "path": "base"})


@pytest.mark.parametrize("role", ["eos", "bos", "pad"])
def test_a_token_that_has_another_role_too_is_not_unknown(tmp_path, role):
    prepared = with_unk_as(tmp_path, role)
    assert (prepared.tokenizer.unk, prepared.source.unknown_tokens) == (None, 0)


def test_cached_shards_that_counted_end_tokens_as_unknown_are_kept_and_report_none(tmp_path, monkeypatch):
    write_shards = pack._write_shards
    with monkeypatch.context() as patch:
        patch.setattr(pack, "_write_shards", lambda batches, unk, out: write_shards(batches, 0, out))
        with_unk_as(tmp_path, "eos")
    again = with_unk_as(tmp_path, "eos")
    assert (again.work(), again.source.unknown_tokens) == ({}, 0)


def test_ids_past_65535_read_back_unchanged_also_through_added_tokens(tmp_path):
    engine = Tokenizer(models.WordLevel({"<eos>": 0} | {f"w{i}": i for i in range(1, 65536)}, unk_token="<eos>"))
    engine.pre_tokenizer = pre_tokenizers.Whitespace()
    engine.add_tokens(["added", "more"])
    engine.enable_truncation(2)
    engine.save(str(tmp_path / "big.json"))
    prepared = with_tokenizer(tmp_path, ["w65535 added w1 more"], kind="pretrained", path="big.json")
    assert prepared.rows()[0]["tokens"] == [65535, 65536, 1, 65537, 0]


def test_start_tokens_and_separators(tmp_path):
    name = write_jsonl(tmp_path / "a.jsonl", ["one", "two"]).name
    prepared = Prepared(
        tmp_path, [{"name": "s", "files": name, "eos": False, "separator": " |\n"}], data=WHOLE | {"bos": True}
    )
    assert [prepared.tokenizer.decode(row["tokens"]) for row in prepared.rows()] == ["<bos>one |\n", "<bos>two |\n"]


def test_the_fast_encoder_equals_the_reference_on_every_character(tmp_path):
    tokenizer = with_tokenizer(tmp_path, ODD * 20 + prose(50), vocab_size=500).tokenizer
    dice = random.Random(0)
    alphabet = "".join(ODD) + "'sT 0123\u00a0\u2028\u0085\x0b\x1c"
    texts = ["".join(dice.choices(alphabet, k=dice.randrange(1, 80))) for _ in range(2000)]
    points = [p for p in range(0x33500) if not 0xD800 <= p < 0xE000]
    texts += ["".join(f" the{chr(p)} {chr(p)}the" for p in points[i : i + 64]) for i in range(0, len(points), 64)]
    fast, reference = BatchEncoder(tokenizer), BatchEncoder(tokenizer, fast=False)
    assert (fast.engine, reference.engine) == ("gigatoken", "tokenizers")
    assert [part.tolist() for part in fast.encode(texts)] == [part.tolist() for part in reference.encode(texts)]


@pytest.mark.parametrize("change", ["normalizer", "prefix space", "added token"])
def test_an_unusual_tokenizer_packs_as_the_reference_encodes(tmp_path, change):
    engine = Prepared(tmp_path / "first").tokenizer.backend
    if change == "normalizer":
        engine.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    elif change == "prefix space":
        engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        engine.add_tokens(["potter carr"])
    engine.save(str(tmp_path / "own.json"))
    texts = ODD + prose(30)
    prepared = with_tokenizer(tmp_path, texts, kind="pretrained", path="own.json")
    assert [row["tokens"][:-1] for row in prepared.rows()] == [engine.encode(text).ids for text in texts]


def test_a_fast_engine_that_goes_wrong_later_is_dropped(tmp_path, monkeypatch):
    honest = BatchEncoder._encode_fast

    def faulty(self, engine, texts):
        return honest(self, engine, [text.replace("kiln", "oven") for text in texts])

    monkeypatch.setattr(BatchEncoder, "_encode_fast", faulty)
    pack._load_encoder.cache_clear()
    assert read_back(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["a kiln", "b"]).name).texts() == ["a kiln", "b"]
    assert (
        json.loads(next(tmp_path.glob("workspace/cache/pack/*/manifest.json")).read_text())["counts"]["engine"]
        == "tokenizers"
    )


@pytest.mark.parametrize(("path", "said"), [("./absent", "there is no"), ("a.jsonl", "is not a tokenizer")])
def test_a_tokenizer_that_cannot_be_had(tmp_path, path, said):
    with pytest.raises(InputError, match=f"tokenizer.path: .*{said}"):
        with_tokenizer(tmp_path, ["x"], kind="pretrained", path=path)


def test_a_tokenizer_from_the_hub_gives_the_ids_of_transformers(tmp_path):
    from transformers import AutoTokenizer

    try:
        reference = AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError:
        needs(False, "the Hub cannot be reached")
    prepared = with_tokenizer(tmp_path, ODD, kind="pretrained", path="openai-community/gpt2")
    assert [row["tokens"] for row in prepared.rows()] == [[*reference(text).input_ids, 50256] for text in ODD]
