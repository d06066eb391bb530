import os
import time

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


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    disk.keep(path := tmp_path / "file" / "entry", b"lost")
    with disk.locked(path) as obstacle:
        assert isinstance(obstacle, OSError)
    assert disk.recall(path) is None and not disk.make_room(path.parent, 0, 0)
