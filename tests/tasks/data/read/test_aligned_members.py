"""Line-aligned files inside an archive."""

import gzip
import shutil

import pytest

from lmkiln.errors import InputError
from lmkiln.recipes.source import SourceConfig
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.data.detect import detect
from lmkiln.tasks.data.read import readers
from lmkiln.tasks.data.read.listing import list_source
from support import Prepared

GERMAN = [f"Der Hund schläft seit {hours} Stunden im Garten." for hours in range(2, 42)]
ENGLISH = [f"The dog has been asleep in the garden for {hours} hours." for hours in range(2, 42)]
OPUS = {
    "README": ["Corpus Name: Dogs"],
    "LICENSE": ["Free to use."],
    "Dogs.de-en.de": GERMAN,
    "Dogs.de-en.en": ENGLISH,
    "Dogs.de-en.ids": ["de/1.xml.gz\ten/1.xml.gz\t1\t1"] * 40,
    "Dogs.de-en.xml": ["<cesAlign/>"],
}


def packed(folder, members, kind="zip"):
    (folder / "loose").mkdir()
    for name, lines in members.items():
        data = "".join(f"{line}\n" for line in lines).encode()
        (folder / "loose" / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return shutil.make_archive(folder / "de-en.txt", kind, folder / "loose")


def read(folder, archive, source="en", target="de", **keys):
    config = SourceConfig(name="s", files=[archive], source=source, target=target, **keys)
    workspace = Workspace(folder / "workspace")
    (file,) = list_source(config, folder, workspace).files(workspace)
    rows = readers.read_member_rows(file, config, [], [])
    return [(row.cells[source].strip(), row.cells[target].strip()) for _, row in rows]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_from_opus_gives_the_shards_of_its_two_files(tmp_path, kind):
    archive = packed(tmp_path, OPUS | {"README.md": ["# Dogs"], "notes.txt": ["None."]}, kind)
    sources = [
        {"files": archive, "source": "en", "target": "de"},
        {"source": "loose/Dogs.de-en.en", "target": "loose/Dogs.de-en.de"},
    ]
    ours, loose = (
        Prepared(tmp_path, [{"name": "s", **source}], task="translation", data={"validation": 0, "test": 0})
        for source in sources
    )
    assert sorted(row["reference"] for row in ours.rows()) == sorted(GERMAN)
    assert [row["source"] for row in ours.rows()] == [row["source"] for row in loose.rows()]
    assert "and 3 more, as not one of two aligned files" in ours.source.warnings[0]


def test_only_the_pairs_of_the_sources_split_are_read(tmp_path):
    members = {
        "train.de.gz": GERMAN[:30],
        "train.en.txt": ENGLISH[:30],
        "test.de": GERMAN[30:],
        "test.en": ENGLISH[30:],
    }
    archive = packed(tmp_path, members | {"train.fr": ["Le chien dort."]})
    pairs = list(zip(ENGLISH, GERMAN, strict=True))
    assert (read(tmp_path, archive), read(tmp_path, archive, split="test")) == (pairs[:30], pairs[30:])


def test_a_missing_language_and_files_of_different_lengths_are_refused(tmp_path):
    archive = packed(tmp_path, OPUS | {"Dogs.de-en.de": GERMAN[1:]})
    with pytest.raises(InputError, match=r"endings \.en and \.fr; it has Dogs\.de-en\.de, "):
        read(tmp_path, archive, target="fr")
    with pytest.raises(InputError, match=r"zip/Dogs\.de-en\.en has 40 lines and .*\.de has 39"):
        read(tmp_path, archive)


def test_init_finds_the_pair_in_the_archive_and_once_it_is_unpacked(tmp_path):
    archive = packed(tmp_path, OPUS)
    workspace = Workspace(tmp_path / "workspace")
    (found,) = detect([archive], workspace, None)
    assert (found.task, found.entry["source"], found.entry["target"]) == ("translation", "de", "en")
    (found,) = detect([str(tmp_path / "loose")], workspace, None)
    assert (found.task, found.entry["target"]) == ("translation", str(tmp_path / "loose/Dogs.de-en.en"))
