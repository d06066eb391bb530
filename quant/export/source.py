"""What an export takes over from the checkpoint that its model was loaded from."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quant.models.files import ADAPTER_CONFIG, side_files
from quant.models.whole import source_folder


def copy_side_files(model: Any, folder: Path, wanted: Callable[[str], bool]) -> None:
    """Copies those of the source's side files that the export lacks. Its README.md makes way for the card."""
    source = source_folder(model)
    for name, path in side_files(source).items() if source else ():
        target = folder / ("README-source.md" if name.lower() == "readme.md" else name)
        if wanted(name) and name != ADAPTER_CONFIG and not target.exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
