"""The dashboards' SQLite files."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from lmkiln.tasks.tracking import databases


def tables(database):
    with closing(sqlite3.connect(database)) as connection:
        return {name for (name,) in connection.execute("SELECT name FROM sqlite_schema")}


@pytest.fixture
def migrations(tmp_path, monkeypatch):
    """The libraries whose migrations were asked for, with a cache of this test's own."""
    asked = []

    def run_migrations(library):
        asked.append(library)
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("CREATE TABLE made (id)")
            return connection.serialize()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(databases, "_run_migrations", run_migrations)
    return asked


@pytest.mark.slow
@pytest.mark.parametrize(("library", "table"), [("prefect", "flow_run"), ("mlflow", "model_versions")])
def test_a_librarys_own_command_makes_its_template(tmp_path, monkeypatch, library, table):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    databases.create(tmp_path / "new.db", library)
    assert {table, "alembic_version"} <= tables(tmp_path / "new.db")


def test_migrations_run_again_only_for_another_version_or_a_damaged_template(tmp_path, migrations, monkeypatch):
    for name in ("first.db", "second.db"):
        databases.create(tmp_path / name, "prefect")
    assert (migrations, tables(tmp_path / "second.db")) == (["prefect"], {"made"})

    (template,) = (tmp_path / "cache").rglob("*.db")
    template.write_bytes(b"\xa5" * 9000)
    databases.create(tmp_path / "third.db", "prefect")
    assert (len(migrations), tables(tmp_path / "third.db"), tables(template)) == (2, {"made"}, {"made"})

    monkeypatch.setattr(databases, "version", lambda library: "99")
    databases.create(tmp_path / "fourth.db", "prefect")
    assert len(migrations) == 3

    template.with_name("prefect-99.db").write_bytes(b"")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    for name in ("fifth.db", "sixth.db"):
        databases.create(tmp_path / name, "prefect")
    assert (len(migrations), tables(tmp_path / "sixth.db")) == (4, {"made"})


def test_many_may_make_the_template_at_once(tmp_path, migrations):
    paths = [tmp_path / f"{number}.db" for number in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda path: databases.create(path, "mlflow"), paths))
    assert all(tables(path) == {"made"} for path in paths)


def test_a_database_is_made_without_a_cache_and_sets_aside_an_earlier_ones_journal(tmp_path, migrations):
    (tmp_path / "cache").write_text("not a folder")
    (tmp_path / "prefect.db-wal").write_text("left behind")
    databases.create(tmp_path / "prefect.db", "prefect")
    assert not (tmp_path / "prefect.db-wal").exists()
    assert [path.read_text() for path in tmp_path.glob("damaged-*")] == ["left behind"]
    assert tables(tmp_path / "prefect.db") == {"made"}


def test_an_emptied_database_is_damaged_and_nothing_that_is_set_aside_is_lost(tmp_path):
    database = tmp_path / "prefect.db"
    (tmp_path / "prefect.db.backup").write_text("the user's")
    for journal in ("first", "second"):
        database.write_bytes(b"")
        (tmp_path / "prefect.db-wal").write_text(journal)
        assert databases.is_damaged(database)
        databases.set_aside(database)
    assert {path.read_text() for path in tmp_path.glob("damaged-*-wal")} == {"first", "second"}
    assert (tmp_path / "prefect.db.backup").exists()


@pytest.mark.parametrize(("near", "offset"), [(b"SQLite", 0), (b"SQLite", 47), (b"TABLE made", 1), (b"needle", 0)])
def test_a_flipped_bit_in_the_header_the_schema_or_an_indexed_value_is_damage(tmp_path, near, offset):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript("CREATE TABLE made (id UNIQUE); INSERT INTO made VALUES ('needle')")
        content = bytearray(connection.serialize())
    content[content.index(near) + offset] ^= 0x80
    (tmp_path / "prefect.db").write_bytes(content)
    assert databases.is_damaged(tmp_path / "prefect.db")


def test_sqlite_on_a_network_file_system_is_recognised(monkeypatch):
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in (("/", "ext4"), ("/home", "nfs4"))]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    assert [databases.shared_file_system(Path(path)) for path in ("/home/a/ws", "/homework")] == ["nfs4", None]
