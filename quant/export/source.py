"""What an export takes over from the checkpoint that its model was loaded from."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quant.config.model import ResolvedModel
from quant.config.trial import digest
from quant.models.checkpoint import file_hash
from quant.models.files import ADAPTER_CONFIG, side_files
from quant.models.sources import fetch_model
from quant.models.whole import source_folder


def source_digest(model: ResolvedModel) -> str:
    """Hashes every file that an export may take over. A model's fingerprint leaves out templates and licences."""
    paths = side_files(fetch_model(model, weights=False))
    return digest({name: os.access(path, os.R_OK) and file_hash(path) for name, path in paths.items()})


def copy_side_files(model: Any, folder: Path, wanted: Callable[[str], bool]) -> None:
    """Copies those of the source's side files that the export lacks. Its README.md makes way for the card."""
    source = source_folder(model)
    for name, path in side_files(source).items() if source else ():
        target = folder / ("README-source.md" if name.lower() == "readme.md" else name)
        if wanted(name) and name != ADAPTER_CONFIG and not target.exists():
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
