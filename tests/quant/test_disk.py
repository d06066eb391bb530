import os
import shutil
import threading
import time
from types import SimpleNamespace

import pytest

from quant.config import disk


def test_an_entry_in_anothers_place_or_of_an_earlier_layout_is_missing(tmp_path):
    disk.keep(first := tmp_path / "cache" / "first", b"two\nlines")
    assert disk.recall(first) == b"two\nlines"
    assert disk.recall(first.rename(first.with_name("second"))) is None
    first.write_text("a" * 64)
    assert disk.recall(first) is None


def test_a_write_that_fails_leaves_the_old_entry_and_no_draft(tmp_path):
    disk.keep(path := tmp_path / "entry", b"old")
    with pytest.raises(KeyboardInterrupt), disk.drafted(path) as draft:
        draft.write_bytes(b"half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), disk.recall(path)) == ([path], b"old")


@pytest.mark.parametrize("in_use_s, left", [(0, "a"), (150, "ab")])
def test_the_oldest_files_and_folders_go_unless_they_are_in_use(tmp_path, in_use_s, left):
    for age, name in enumerate(["a", "b/part", "c", "d/part", "d.lock"]):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(10))
        os.utime(tmp_path / name.partition("/")[0], (time.time() - 100 * age,) * 2)
    assert not disk.make_room(tmp_path, 10**18, 15, in_use_s)
    assert sorted(path.name for path in tmp_path.iterdir()) == [*left, "d.lock"]


@pytest.mark.parametrize("size, left", [(5, "abc"), (15, "ab"), (35, ""), (36, "abc")])
def test_a_yielding_cache_gives_up_what_makes_the_room(tmp_path, monkeypatch, size, left):
    for age, name in enumerate("abc"):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (time.time() - 100 * age,) * 2)
    monkeypatch.setattr(disk, "_SPARE_BYTES", 0)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=35 - 10 * len(os.listdir(tmp_path)))
    )
    assert disk.make_room(tmp_path, size, 100, yielding=True) == (size <= 35)
    assert sorted(os.listdir(tmp_path)) == list(left)


def test_writes_in_the_background_keep_their_order_and_only_a_few_wait():
    idle, written = threading.Event(), []
    with disk.in_background() as submit:
        for number in range(10):
            if number == disk._MOST_WAITING:
                assert not written
                threading.Timer(0.05, idle.set).start()
            submit(lambda number=number: idle.wait(20) and written.append(number))
            assert number - len(written) < disk._MOST_WAITING
    assert written == list(range(10))


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    disk.keep(path := tmp_path / "file" / "entry", b"lost")
    with disk.locked(path) as obstacle:
        assert isinstance(obstacle, OSError)
    assert disk.recall(path) is None and not disk.make_room(path.parent, 0, 0)
