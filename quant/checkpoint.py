"""What a model's folder holds, learnt without loading it. Imports no torch."""

import contextlib
import hashlib
import json
import math
import time
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors import SafetensorError, safe_open

from quant.config import Dtype
from quant.errors import InputError
from quant.hardware import cache_dir
from quant.trial import digest

SMALL_FILES = ["*.json", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "*.py"]
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
_DTYPES: dict[str, Dtype] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_SETTLED_S = 2.0


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would take the weights from."""
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHT_FILES)), [])


def folder_fingerprint(folder: Path) -> str:
    """A hash of the content of the weights, configuration, tokenizer and code."""
    small = [path for path in folder.iterdir() if any(fnmatchcase(path.name, p) for p in SMALL_FILES)]
    return digest({path.name: _file_hash(path) for path in [*small, *weight_files(folder)] if path.is_file()})


def _file_hash(path: Path) -> str:
    """Remembered by size, inode and both times. A copy can forge the modification time, but not ctime."""
    stat = path.stat()
    identity = [str(path.resolve()), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns]
    note = cache_dir() / "hashes" / digest(identity)
    with contextlib.suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    # A file written just now could be written again within the same tick of the file system's clock.
    settled = time.time() - stat.st_ctime > _SETTLED_S
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if settled:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(found)
    return found


def tensor_summary(folder: Path) -> tuple[int | None, Dtype | None]:
    """How many numbers the safetensors files hold, and their floating-point type if they have only one."""
    count, dtypes = 0, set()
    for path in folder.glob(WEIGHT_FILES[0]):
        try:
            with safe_open(path, "numpy") as file:
                for tensor in map(file.get_slice, file.keys()):
                    count += math.prod(tensor.get_shape())
                    dtypes.add(tensor.get_dtype())
        except SafetensorError as error:
            raise InputError(f"{path} is damaged or incomplete: {error}") from error
    floating = [dtype for dtype in dtypes if dtype.startswith(("F", "BF"))]
    return count or None, _DTYPES.get(floating[0]) if len(floating) == 1 else None


def read_config(folder: Path) -> dict:
    """The model's config.json."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise InputError(f"{folder} has no config.json, so it is not a transformers model") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's configuration")
    return config
