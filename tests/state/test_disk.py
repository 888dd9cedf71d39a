import os
import pickle
import random
import resource
import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest

from gateway.state import store as buffered
from gateway.state.disk import DiskBackend
from gateway.state.store import BufferedStore
from harness.servers import eventually

ITEMS = {f"static1:{number}": random.Random(number).randbytes(700) for number in range(300)}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(buffered, "RETRY", 0.05)
    monkeypatch.setattr("gateway.state.disk.WRITE_TIMEOUT", 0.05)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my cache ?#%"


def opened(folder, max_size=2**30):
    return closing(BufferedStore(DiskBackend(folder, max_size)))


def write(store, items, ttl=None):
    store.put(items, ttl)
    store.flush().result(60)


def works(store):
    """What is put now reaches the file: nothing is left in memory to answer from."""
    write(store, ITEMS)
    return store.get(list(ITEMS)) == list(ITEMS.values()) and not store.failing


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / "cache.db")) as connection, connection:
        return connection.execute(statement, values).fetchall()


def test_values_survive_a_restart_byte_for_byte(folder):
    items = {**ITEMS, "plan1:empty": b"", "plan1:nul": b"\0a\0", 'plan1:"é': b"\xff"}
    with opened(folder) as store:
        store.put(items)
    with opened(folder) as store:
        assert store.get([*items, "plan1:absent", "plan1:nul"]) == [*items.values(), None, b"\0a\0"]


def test_the_newest_value_is_read_before_and_after_it_is_written(folder):
    with opened(folder) as store:
        write(store, {"plan1:a": b"old"})
        store.put({"plan1:a": b"new"})
        assert store.get(["plan1:a"]) == [b"new"]
        store.flush().result(60)
        assert store.get(["plan1:a"]) == [b"new"]


def test_an_expired_value_is_not_given_and_leaves_the_file(folder):
    with opened(folder) as store:
        write(store, {"plan1:brief": b"a secret summary"}, ttl=0.05)
        eventually(lambda: store.get(["plan1:brief"]) == [None])
        write(store, {})
    assert b"a secret summary" not in b"".join(path.read_bytes() for path in folder.iterdir())


def test_a_full_cache_drops_its_oldest_values(folder):
    with opened(folder, max_size=10**6) as store:
        for batch in range(15):
            write(store, {f"{key}.{batch}": value for key, value in ITEMS.items()})
        assert store.get(["static1:1.0", "static1:1.14"]) == [None, ITEMS["static1:1"]]
    assert 500_000 < (folder / "cache.db").stat().st_size <= 10**6


def test_only_its_owner_can_enter_the_folder(folder):
    folder.mkdir(mode=0o755)
    with opened(folder) as store:
        write(store, ITEMS)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_planted_row_runs_no_code(folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    with opened(folder) as store:
        write(store, {"plan1:a": b"a", "plan1:b": b"b"})
        sql(folder, "UPDATE Cache SET value = ? WHERE key = 'plan1:a'", pickle.dumps(Trap()))
        sql(folder, "UPDATE Cache SET value = 'text', expires = 'never' WHERE key = 'plan1:b'")
        assert store.get(["plan1:a", "plan1:b"]) == [None, None]
        assert works(store)
    assert not (tmp_path / "sprung").exists()


def test_a_cache_of_another_version_is_replaced_without_a_warning_and_none_of_it_stays(folder, caplog):
    folder.mkdir()
    sql(folder, "CREATE TABLE Cache (key BLOB, raw INTEGER, value BLOB)")
    sql(folder, "INSERT INTO Cache VALUES ('summary1:a', 1, 'a summary in clear')")
    with opened(folder) as store:
        assert works(store)
    assert b"in clear" not in b"".join(path.read_bytes() for path in folder.iterdir())
    assert not caplog.text


def test_workers_that_start_together_end_up_with_one_file(folder, monkeypatch, caplog):
    monkeypatch.setattr("gateway.state.disk.WRITE_TIMEOUT", 30)
    with ExitStack() as stack:
        stores = [stack.enter_context(opened(folder)) for _ in range(6)]
        for number, store in enumerate(stores):
            write(store, {f"plan1:{number}": b"kept"})
        assert stores[0].get([f"plan1:{number}" for number in range(6)]) == [b"kept"] * 6
    assert not caplog.text


def test_a_value_damaged_inside_a_sound_file_is_a_miss(folder):
    with opened(folder) as store:
        store.put(ITEMS)
    file, value = folder / "cache.db", ITEMS["static1:7"]
    file.write_bytes(file.read_bytes().replace(value[:20], bytes(20)))
    with opened(folder) as store:
        assert store.get(["static1:7", "static1:8"]) == [None, ITEMS["static1:8"]]


def overwrite(folder):
    for path in folder.iterdir():
        path.write_bytes(b"not a database " * 300)


def empty(folder):
    for path in folder.iterdir():
        path.write_bytes(b"")


def scramble(folder):
    for path in folder.iterdir():
        with path.open("r+b") as file:
            file.seek(5000)
            file.write(random.Random(0).randbytes(max(0, path.stat().st_size - 5000)))


DAMAGE = {
    "deleted": shutil.rmtree,
    "database deleted": lambda folder: (folder / "cache.db").unlink(),
    "overwritten": overwrite,
    "emptied": empty,
    "scrambled": scramble,
    "table dropped": lambda folder: sql(folder, "DROP TABLE Cache"),
    "column renamed": lambda folder: sql(folder, "ALTER TABLE Cache RENAME expires TO nonsense"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_cache_damaged_between_runs_heals(folder, name):
    with opened(folder) as store:
        store.put(ITEMS)
    DAMAGE[name](folder)
    with opened(folder) as store:
        assert store.get(["static1:1"]) in ([None], [ITEMS["static1:1"]])
        eventually(lambda: works(store), 20)


@pytest.mark.parametrize("name", DAMAGE)
def test_a_cache_damaged_while_two_workers_have_it_open_heals(folder, name):
    with opened(folder) as store, opened(folder) as other:
        eventually(lambda: works(store) and works(other), 20)
        DAMAGE[name](folder)
        assert store.get(["static1:1"]) in ([None], [ITEMS["static1:1"]])

        def shared():
            write(store, {"plan1:after": b"healed"})
            return works(store) and works(other) and other.get(["plan1:after"]) == [b"healed"]

        eventually(shared, 20)


def test_a_locked_cache_fails_without_raising_and_is_kept(folder):
    with opened(folder) as store:
        write(store, {"plan1:before": b"kept"})
        with closing(sqlite3.connect(folder / "cache.db")) as intruder:
            intruder.execute("BEGIN EXCLUSIVE")
            write(store, ITEMS)
            assert store.failing and store.get(["static1:1"]) == [None]
        eventually(lambda: not store.failing)
        assert store.get(["plan1:before"]) == [b"kept"] and works(store)


def test_a_full_disk_fails_without_raising_and_heals_when_there_is_room(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(folder) as store:
        write(store, {"plan1:before": b"kept"})
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
        try:
            write(store, {"static1:large": bytes(2**23)})
            assert store.get(["static1:large"]) == [None]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        eventually(lambda: works(store))
        assert store.get(["plan1:before"]) == [b"kept"]


def test_what_waits_to_be_written_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(buffered, "MAX_PENDING", 7000)
    with opened(folder) as store:
        store.put(ITEMS)
        assert sum(map(bool, store.get(list(ITEMS)))) == 10
