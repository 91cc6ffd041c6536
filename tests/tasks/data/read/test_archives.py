"""Archives and dataset folders: which files are read, and within which limits."""

import gzip
import io
import json
import tarfile
import zipfile

import datasets
import pandas as pd
import pytest

from lmkiln.errors import InputError
from lmkiln.tasks.data.read import archives
from lmkiln.tasks.runs.inspect_batch import inspect_batch
from support import Prepared, new_run, prose, read_back

TRAIN = prose(6)
TEST = prose(3, seed=1)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 4096\n"


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    return pd.DataFrame({"text": texts}).to_parquet()


def as_zip(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return out.getvalue()


def as_tar(members, mode="w:gz"):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type = tarfile.SYMTYPE
                info.linkname = data
                archive.addfile(info)
            else:
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def store(folder, name, members):
    """Save the members as the archive or the folder that the name says."""
    if "." in name:
        members = {
            "": as_zip(members) if name.endswith(".zip") else as_tar(members, "w" if name.endswith(".tar") else "w:gz")
        }
    for path, data in members.items():
        (folder / name / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / name / path).write_bytes(data)
    return name


CONTAINERS = ["set", "set.zip", "set.tar", "set.tar.gz", "set.tgz"]
LAYOUTS = {
    "a cloned repository": {
        ".gitattributes": b"*.parquet filter=lfs\n",
        "README.md": b"---\npretty_name: Kilns\n---\nA card.\n",
        "data/test-00000-of-00001.parquet": parquet(TEST),
        "data/train-00000-of-00002.parquet": parquet(TRAIN[:3]),
        "data/train-00001-of-00002.parquet": parquet(TRAIN[3:]),
    },
    "a file for each split": {"LICENSE.txt": b"Free.", "dev.jsonl": jsonl(TEST), "train.jsonl": jsonl(TRAIN)},
    "under a split's word": {"sem-eval/testset.jsonl": jsonl(TEST), "sem-eval/trainset.jsonl": jsonl(TRAIN)},
    "named splits": {"test_matched.jsonl": jsonl(TEST), "train.jsonl": jsonl(TRAIN)},
    "a folder for each split": {"test/a.jsonl": jsonl(TEST), "train/b.jsonl.gz": gzip.compress(jsonl(TRAIN))},
}


@pytest.mark.parametrize("name", CONTAINERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_of_a_dataset_only_the_training_split_is_read_and_the_report_says_so(tmp_path, name, layout):
    prepared = read_back(tmp_path, store(tmp_path, name, LAYOUTS[layout]))
    assert prepared.texts() == TRAIN
    left_out = [path for path in LAYOUTS[layout] if "train" not in path and not path.startswith(".")]
    assert all(path in " ".join(prepared.source.warnings) for path in left_out)


@pytest.mark.parametrize("name", ["set", "set.tar.gz"])
def test_a_held_out_source_takes_its_own_split_of_the_same_dataset(tmp_path, name):
    store(tmp_path, name, {"dev.csv": b"de,en\nja,yes\n", "train.csv": b"de,en\nnein,no\n"})
    source = {"files": name, "source": "de", "target": "en"}
    sources = [source | {"name": "a"}, source | {"name": "b", "split": "validation"}]
    prepared = Prepared(tmp_path, sources, task="translation", data={"test": 0})
    assert (prepared.texts(), prepared.texts("validation")) == (["no"], ["yes"])


@pytest.mark.parametrize("name", ["set", "set.zip", "set.tar"])
def test_a_card_says_which_files_are_the_training_split(tmp_path, name):
    files = "  - {split: train, path: first/*}\n  - {split: test, path: second/*}"
    card = f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}\n---\n".encode()
    members = {"README.md": card, "first/a.jsonl": jsonl(TRAIN), "second/a.jsonl": jsonl(TEST)}
    assert read_back(tmp_path, store(tmp_path, name, members)).texts() == TRAIN
    with pytest.raises(InputError, match=r"its card leaves out second/a\.jsonl, which comes before it"):
        read_back(tmp_path, store(tmp_path, "late.tar", dict(reversed(members.items()))))


def test_a_folder_that_datasets_saved_gives_its_training_split(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in [("train", TRAIN), ("test", TEST)]}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    splits["train"].save_to_disk(tmp_path / "one")
    assert read_back(tmp_path, "both").texts() == read_back(tmp_path, "one").texts() == TRAIN


def test_plain_notes_keep_their_readme_and_a_story_about_a_test(tmp_path):
    members = {
        name: f"{name}\n".encode()
        for name in ("README.md", "test-match.txt", "testing/a.md", "train-journey.txt", "training/a.md")
    }
    assert read_back(tmp_path, store(tmp_path, "notes", members)).texts() == [
        data.decode() for data in members.values()
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet", "a.zip", "a.csv"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        read_back(tmp_path, name)


def test_a_members_name_is_only_a_label_and_links_are_not_followed(tmp_path):
    (tmp_path / "secret.txt").write_text("Not for training.")
    members = {"../../up.txt": b"One\n", f"{tmp_path}/absolute.txt": b"Two\n", "link.txt": str(tmp_path / "secret.txt")}
    members |= {"__MACOSX/._up.txt": b"\0\5\26\7", "cover.jpg": b"\xff\xd8"}
    folder = tmp_path / "two" / "down"
    prepared = read_back(folder, store(folder, "a.tar", members))
    assert prepared.texts() == ["One\n", "Two\n"]
    assert [path.name for path in tmp_path.rglob("*.txt") if path.stem in ("up", "absolute")] == []
    assert all(name in " ".join(prepared.source.warnings) for name in ("link.txt", "cover.jpg"))


def test_a_dropped_row_and_a_batch_are_traced_to_the_member_and_its_line(tmp_path):
    inner = as_zip({"b.jsonl": jsonl(TRAIN[3:]) + b"oops\n"})
    name = store(tmp_path, "a.tar.gz", {"a.jsonl": jsonl(TRAIN[:3]), "inner.zip": inner})
    run = new_run(tmp_path, [{"name": "s", "files": name}], data={"validation": 0})
    (example,) = run.dataset().sources["s"].examples["bad row"]
    assert (example.file, example.line) == ("a.tar.gz/inner.zip/b.jsonl", 4)
    pieces = [
        piece for step in (1, 2, 3) for row in inspect_batch(run, step).model_dump()["rows"] for piece in row["pieces"]
    ]
    first_rows = {"a.tar.gz/a.jsonl": 0, "a.tar.gz/inner.zip/b.jsonl": 3}
    assert {piece["file"] for piece in pieces} == set(first_rows)
    for piece in pieces:
        assert piece["text"].removesuffix("<eos>") in TRAIN[first_rows[piece["file"]] + piece["line"] - 1]


def test_nesting_is_limited(tmp_path):
    members = {"a.jsonl": jsonl(TRAIN)}
    for _ in range(archives.MAX_DEPTH - 1):
        members = {"inner.zip": as_zip(members)}
    assert read_back(tmp_path, store(tmp_path, "deep.zip", members)).texts() == TRAIN
    with pytest.raises(InputError, match="may be nested 3 deep"):
        read_back(tmp_path, store(tmp_path, "deeper.zip", {"inner.zip": as_zip(members)}))


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
@pytest.mark.parametrize("member", ["a.txt", "a.txt.gz"])
def test_expansion_is_limited(tmp_path, monkeypatch, name, member):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 100_000)
    data = b"a " * 5_000_000
    with pytest.raises(InputError, match=f"{name} expands to more than"):
        read_back(tmp_path, store(tmp_path, name, {member: gzip.compress(data) if member.endswith(".gz") else data}))


@pytest.mark.parametrize("name", CONTAINERS[1:4])
def test_an_archive_cut_short_is_refused(tmp_path, name):
    store(tmp_path, name, {f"{number}.txt": prose(1, number, 20)[0][:512].encode() for number in range(40)})
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2048 * 1024])  # in a tar archive, between two members
    with pytest.raises(InputError, match=f"{name}.*cut short"):
        read_back(tmp_path, name)


def test_an_archive_is_never_read_as_text(tmp_path):
    store(tmp_path, "code.tar.gz", {"a.py": b"pass\n"})
    assert read_back(tmp_path, "code.tar.gz", format="text").texts() == ["pass\n"]
    (tmp_path / "code.tar.gz").rename(tmp_path / "code.txt.gz")
    with pytest.raises(InputError, match="is an archive, and not text"):
        read_back(tmp_path, "code.txt.gz")
