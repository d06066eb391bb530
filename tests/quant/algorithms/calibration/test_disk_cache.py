import shutil
import threading

import pytest
import torch

from quant.algorithms.calibration import disk_cache
from quant.config import disk
from quant.models.layers import Layer

LAYERS = [Layer(f"layer{n}", "", "linear", 8, 8) for n in range(4)]
VALUES = [torch.arange(64.0).view(8, 8), torch.empty(0), torch.ones(8, 8), torch.full((8, 8), 3.0)]
EXPECTED = [([layer], value.tolist()) for layer, value in zip(LAYERS, VALUES, strict=True)]
DAMAGE = {
    "value": ("2.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\1")),
    "type": ("2.safetensors", lambda path: path.write_bytes(path.read_bytes().replace(b"F32", b"I32"))),
    "cut": ("2.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9])),
    "swapped": ("2.safetensors", lambda path: shutil.copy(path.with_name("3.safetensors"), path)),
    "gone": ("3.safetensors", lambda path: shutil.rmtree(path.parent)),
    "shorter index": (
        "index.json",
        lambda path: path.write_text(path.read_text().replace(', ["layer3"]', "")),
    ),
    "index without a checksum": ("index.json", lambda path: path.write_text('[["layer0"]]')),
    "empty index": ("index.json", lambda path: path.write_text("")),
}


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_changes_no_value_even_halfway(tmp_path, monkeypatch, damage, room):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    monkeypatch.setattr(disk, "_SPARE_BYTES", 0)
    made = []

    def make():
        made.append(True)
        yield from (([layer], value) for layer, value in zip(LAYERS, VALUES, strict=True))

    def read():
        entries = disk_cache.cached_on_disk("key", LAYERS, torch.device("cpu"), make, 0)
        return ((group, value.tolist()) for group, value in entries)

    assert list(read()) == EXPECTED
    first, second = read(), read()
    begun = [next(first)]
    name, spoil = DAMAGE[damage]
    spoil(tmp_path / "statistics" / "key" / name)
    monkeypatch.setattr(disk, "_SPARE_BYTES", 0 if room else 10**18)
    assert list(second) == EXPECTED
    assert begun + list(first) == EXPECTED
    assert len(made) == (2 if room or name == "index.json" else 3)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Reads the entries. `cached.made` lists the layers that were worked out."""
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path))
    monkeypatch.setattr(disk, "_SPARE_BYTES", 0)

    def make(done=()):
        for layer, value in zip(LAYERS, VALUES, strict=True):
            if layer not in done:
                read.made.append(layer)
                yield [layer], value

    def read(wanted=None):
        entries = disk_cache.cached_on_disk("a.key", LAYERS, torch.device("cpu"), make, 0, make, wanted)
        return ((group, value.tolist()) for group, value in entries)

    read.made = []
    return read


def test_entries_are_handed_on_while_the_disk_is_busy_and_are_not_read_back(cached, monkeypatch):
    idle, keep = threading.Event(), disk_cache.keep_tensors
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "keep_tensors", lambda *args: idle.wait(20) and keep(*args))
        patch.setattr(disk_cache, "recall_tensors", None)
        entries = cached()
        found = [next(entries) for _ in LAYERS]
        idle.set()
        assert found + list(entries) == EXPECTED
    assert (list(cached()), cached.made) == (EXPECTED, LAYERS)


def test_what_a_stopped_worker_had_finished_is_kept(cached):
    entries = cached()
    assert [next(entries), next(entries)] == EXPECTED[:2]
    del entries
    assert (list(cached()), list(cached()), cached.made) == (EXPECTED, EXPECTED, LAYERS)


def test_an_entry_that_is_not_wanted_is_not_read(cached, tmp_path):
    list(cached())
    (tmp_path / "statistics/a.key/0.safetensors").unlink()
    assert (list(cached({LAYERS[2]})), cached.made) == (EXPECTED[2:3], LAYERS)


def test_a_second_worker_does_not_wait_for_the_first_ones_use_of_the_entries(cached, tmp_path):
    first, theirs = cached(), []
    found = [next(first)]
    second = threading.Thread(target=lambda: theirs.extend(cached()), daemon=True)
    second.start()
    while not disk.is_locked(tmp_path / "statistics/queue-a.key"):
        second.join(0.01)
    found.append(next(first))
    second.join(20)
    assert theirs == EXPECTED
    assert (found + list(first), cached.made) == (EXPECTED, LAYERS)


def test_a_disk_that_fills_halfway_changes_no_value_and_keeps_nothing(cached, tmp_path, monkeypatch):
    keep = disk_cache.keep_tensors
    monkeypatch.setattr(disk_cache, "keep_tensors", lambda path, *rest: path.stem < "2" and keep(path, *rest))
    assert (list(cached()), cached.made) == (EXPECTED, LAYERS)
    assert not list(tmp_path.rglob("*.safetensors"))
