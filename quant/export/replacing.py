"""Clears a folder of its old export, and keeps whatever its user may have changed in it."""

import contextlib
import itertools
from pathlib import Path

from quant.export.readback import difference, intruders
from quant.export.receipt import Receipt, holds_weights


def make_way(folder: Path, old: Receipt | None, new: Receipt) -> Path | None:
    """Removes the old export's files, and leaves those that belong to neither.

    An edited file is moved into a new subfolder, which is returned.
    """
    listed, added = old.files if old else {}, intruders(folder, new)
    aside = next(path for n in itertools.count(1) if not (path := folder / f"replaced-{n}").exists())
    for name in {*listed, *new.files, *added}:
        path, known = folder / name, listed.get(name) or new.files.get(name)
        if not path.exists():
            continue
        if known and path.is_file() and (holds_weights(name) or not difference(folder, name, known)):
            path.unlink()
        else:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(aside / name)
    for below in sorted({parent for name in listed for parent in Path(name).parents[:-1]}, reverse=True):
        with contextlib.suppress(OSError):
            (folder / below).rmdir()  # which succeeds only if it is empty
    return aside if aside.exists() else None
