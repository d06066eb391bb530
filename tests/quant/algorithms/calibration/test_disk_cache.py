import shutil
from types import SimpleNamespace

import pytest
import torch

from quant.algorithms.calibration import disk_cache
from quant.config import disk

LAYERS = [SimpleNamespace(name=f"layer{n}") for n in range(4)]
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

    first, second = read(), read()
    begun = [next(first)]
    name, spoil = DAMAGE[damage]
    spoil(tmp_path / "statistics" / "key" / name)
    monkeypatch.setattr(disk, "_SPARE_BYTES", 0 if room else 10**18)
    assert list(second) == EXPECTED
    assert begun + list(first) == EXPECTED
    assert len(made) == (2 if room else 3)
